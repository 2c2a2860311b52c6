"""From a torch detector to the float graph that `engines.runtime.head` describes."""

import copy
import io
import warnings

import numpy as np
import onnx
import onnxslim
import torch
from onnx import numpy_helper
from torch import nn
from ultralytics.nn.modules import C2f
from ultralytics.nn.tasks import DetectionModel

from calibration.errors import LeafscoutError
from engines.runtime.head import BOX_BINS, INPUT, LOGITS

OPSET = 19


def _some_filters(block: nn.Module, filters: slice) -> nn.Module:
    part = copy.deepcopy(block)
    part.conv.weight = nn.Parameter(block.conv.weight[filters])
    part.conv.bias = nn.Parameter(block.conv.bias[filters])
    return part


class _UnsplitC2f(nn.Module):
    """C2f with two convolutions in place of one and a Split, at which INT8 would drop to float."""

    def __init__(self, block: C2f) -> None:
        super().__init__()
        self.cv1a = _some_filters(block.cv1, slice(block.c))
        self.cv1b = _some_filters(block.cv1, slice(block.c, None))
        self.m, self.cv2 = block.m, block.cv2

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = [self.cv1a(x), self.cv1b(x)]
        for inner in self.m:
            parts.append(inner(parts[-1]))
        return self.cv2(torch.cat(parts, 1))


class _Deployed(nn.Module):
    """Takes the camera's own bytes, and stops before decoding."""

    def __init__(self, source: DetectionModel) -> None:
        super().__init__()
        layers = copy.deepcopy(source).float().eval().fuse(verbose=False).model
        self.sources = [layer.f for layer in layers]
        self.model = nn.ModuleList(_UnsplitC2f(it) if isinstance(it, C2f) else it for it in layers)
        # Reversing the first filters' channels turns BGR into RGB for nothing.
        stem = next(module for module in self.model.modules() if isinstance(module, nn.Conv2d))
        if stem.in_channels != 3:
            raise LeafscoutError(f"this model takes {stem.in_channels} channels, and frames have 3")
        stem.weight = nn.Parameter(stem.weight.flip(1))

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # TensorRT refuses to transpose uint8, so the cast comes first.
        pixels = image.float().permute(0, 3, 1, 2) * (1 / 255)
        *body, head = self.model
        made = [body[0](pixels)]
        for layer, source in zip(body[1:], self.sources[1:-1], strict=True):
            made.append(layer(made[source] if isinstance(source, int) else [made[i] for i in source]))
        raw = head.forward_head([made[i] for i in self.sources[-1]], head.cv2, head.cv3)
        return raw["scores"], raw["boxes"]


def _shorten_weights(graph: onnx.ModelProto) -> None:
    """Rounds the weights to the 11 significant bits that checkpoints and FP16 engines hold.

    Fusing batch norm fills the other 13 with digits that mean nothing, and that no zip can shrink.
    """
    for tensor in graph.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and sum(side > 1 for side in tensor.dims) > 1:
            bits = numpy_helper.to_array(tensor).view(np.uint32)
            tensor.CopyFrom(
                numpy_helper.from_array((bits + 0x1000 >> 13 << 13).view(np.float32), tensor.name)
            )


def export(model: DetectionModel, input_size: tuple[int, int]) -> onnx.ModelProto:
    return trace(_Deployed(model), input_size, [LOGITS, BOX_BINS])


def trace(deployed: nn.Module, input_size: tuple[int, int], outputs: list[str]) -> onnx.ModelProto:
    image = torch.zeros(1, input_size[1], input_size[0], 3, dtype=torch.uint8)
    buffer = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # The tracer warns of every shape that it makes static.
        torch.onnx.export(
            deployed.eval(),
            (image,),
            buffer,
            input_names=[INPUT],
            output_names=outputs,
            opset_version=OPSET,
            dynamo=False,
        )
    graph = onnxslim.slim(onnx.load_from_string(buffer.getvalue()))
    for index, node in enumerate(graph.graph.node):
        node.name = node.name or f"{node.op_type}_{index}"
    _shorten_weights(graph)
    return graph
