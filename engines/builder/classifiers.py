"""From a torch classifier to the float graph that `engines.runtime.classifier` describes."""

import copy

import onnx
import torch
from torch import nn

from engines.builder.export import trace
from engines.models.classifier import Classifier
from engines.models.texture import TextureNet
from engines.runtime.classifier import BYTE_WORTHS
from engines.runtime.head import LOGITS


class _Pixels(nn.Module):
    """Takes the camera's own bytes. The first filters absorb BGR and the deviation, but not the mean."""

    def __init__(self, source: Classifier) -> None:
        super().__init__()
        self.network = copy.deepcopy(source.network)
        mean, std = (
            torch.as_tensor(it).float().reshape(1, 3, 1, 1).flip(1) for it in (source.mean, source.std)
        )
        # Zero must stay the mean, which padding stands for. The pixels then fill -1..1, as INT8 expects.
        reach = float(torch.maximum(mean, 1 - mean).max())
        self.centre, self.gain = mean * 255 if mean.any() else None, 1 / (255 * reach)
        stem = next(module for module in self.network.modules() if isinstance(module, nn.Conv2d))
        stem.weight = nn.Parameter(stem.weight.flip(1) * reach / std)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        pixels = image.float().permute(0, 3, 1, 2)
        if self.centre is not None:
            pixels = pixels - self.centre
        return _as_anchors(self.network(pixels * self.gain))


class _Features(nn.Module):
    def __init__(self, source: TextureNet) -> None:
        super().__init__()
        self.network = source.network

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return _as_anchors(self.network((image.float() * torch.tensor(BYTE_WORTHS)).sum(dim=3).flatten(1)))


def _as_anchors(logits: torch.Tensor) -> torch.Tensor:
    return (logits - logits.amax(dim=1, keepdim=True)).unsqueeze(1)


def export_classifier(model: Classifier | TextureNet, input_size: tuple[int, int]) -> onnx.ModelProto:
    return trace(_Features(model) if isinstance(model, TextureNet) else _Pixels(model), input_size, [LOGITS])
