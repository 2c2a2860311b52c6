"""The forward pass of a training step, and its replay as a CUDA graph."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import nn
from ultralytics.nn.modules import Concat
from ultralytics.nn.tasks import DetectionModel

from engines.training.hardware import Hardware

Outputs = tuple[torch.Tensor, ...]


def first_join(model: DetectionModel) -> nn.Module:
    """The layer of the neck that holds the backbone's stride-16 and stride-32 features."""
    return next(layer for layer in model.model if isinstance(layer, Concat))


class Forward(nn.Module):
    """From images to the box bins, the class logits, the features for a teacher and the head's inputs."""

    def __init__(self, model: DetectionModel, hardware: Hardware) -> None:
        super().__init__()
        self.model, self.bfloat16 = model, hardware.bfloat16
        self._joined: list[torch.Tensor] = []
        first_join(model).register_forward_hook(lambda _, __, output: self._joined.append(output))

    def forward(self, images: torch.Tensor) -> Outputs:
        # A graph would keep using the cached casts of the weights that it was captured with.
        with torch.autocast(images.device.type, torch.bfloat16, self.bfloat16, cache_enabled=False):
            found, features = self.model.predict(images), self._joined.pop()
        # bfloat16 counts whole pixels only up to 256, which is too coarse for boxes and anchors.
        levels = (level.detach()[:, :1].float() for level in found["feats"])
        return found["boxes"].float(), found["scores"].float(), features.float(), *levels


def replayed(forward: Forward, sample: torch.Tensor) -> Callable[[torch.Tensor], Outputs]:
    """`forward`, run as a CUDA graph for batches of the sample's shape, if the GPU has the memory.

    A small network's kernels take longer to launch than to run. Each replay overwrites the gradients of
    the last, so this cannot accumulate them. Call it before the first step.
    """
    before = deepcopy(forward.train().state_dict())
    forward(sample)
    # The graph keeps its memory, so other shapes and validation need as much again.
    roomy = 2.5 * torch.cuda.max_memory_allocated(sample.device) < torch.cuda.mem_get_info(sample.device)[0]
    eager = forward.forward
    graph = torch.cuda.make_graphed_callables(forward, (sample,)) if roomy else eager
    forward.load_state_dict(before)  # The sample has moved the batch norms' statistics.
    return lambda images: (graph if images.shape == sample.shape else eager)(images)
