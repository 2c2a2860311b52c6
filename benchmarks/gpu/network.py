"""An ONNX graph run by PyTorch, node by node, in the types that the graph gives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import onnx
import torch
from onnx import TensorProto
from torch.nn import functional

from engines.runtime.graph import Wiring

TYPES = {TensorProto.UINT8: torch.uint8, TensorProto.FLOAT16: torch.half, TensorProto.FLOAT: torch.float}
# After their first input these take plain numbers, which have to stay on the host.
_TAKE_NUMBERS = ("Clip", "Pow", "Reduce", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Unsqueeze")


def _conv(x: Any, weight: Any, bias: Any = None, **given: Any) -> Any:
    top, left, bottom, right = given.get("pads", [0] * 4)
    if (top, left) != (bottom, right):
        x, top, left = functional.pad(x, (left, right, top, bottom)), 0, 0
    strides, dilations, groups = (given.get(it, 1) for it in ("strides", "dilations", "group"))
    return functional.conv2d(x, weight, bias, strides, (top, left), dilations, groups)


def _slice(x: Any, starts: Any, ends: Any, axes: Any, steps: Any = None) -> Any:
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


def _dequantise(levels: Any, scale: Any, _zero: Any, axis: int = 0) -> Any:
    return levels.to(scale.dtype) * scale.reshape(-1, *[1] * (levels.ndim - axis - 1))


def _gemm(x: Any, weight: Any, bias: Any = None, **given: Any) -> Any:
    return functional.linear(x, weight if given.get("transB") else weight.T, bias)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "Cast": lambda x, to, **_: x.to(TYPES[to]),
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "DequantizeLinear": _dequantise,
    "Div": torch.div,
    "Flatten": lambda x, axis=1: x.flatten(axis),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "MatMul": torch.matmul,
    "MaxPool": lambda x, kernel_shape, strides, pads, **_: functional.max_pool2d(
        x, kernel_shape, strides, pads[:2]
    ),
    "Mul": torch.mul,
    "Pow": torch.pow,
    "QuantizeLinear": lambda x, scale, _zero: (x.float() / scale.float()).round().clamp(-128, 127),
    "ReduceMax": lambda x, axes, keepdims=1, **_: x.amax(axes, keepdim=bool(keepdims)),
    "ReduceMean": lambda x, axes, keepdims=1, **_: x.mean(axes, keepdim=bool(keepdims)),
    "ReduceSum": lambda x, axes, keepdims=1, **_: x.sum(axes, keepdim=bool(keepdims)),
    "Relu": torch.relu,
    "Reshape": lambda x, shape, **_: x.reshape([side or x.shape[at] for at, side in enumerate(shape)]),
    "Resize": lambda x, _roi, scales, **_: functional.interpolate(x, scale_factor=scales[2:]),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Split": lambda x, sizes=None, axis=0, num_outputs=0: (
        x.split(sizes, axis) if sizes else x.chunk(num_outputs, axis)
    ),
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes: x.squeeze(axes),
    "Sub": torch.sub,
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": lambda x, axes: x.unsqueeze(*axes),
}


class Network:
    """It fuses only SiLU, and computes INT8 layers in floating point, so TensorRT would be faster."""

    def __init__(self, model: onnx.ModelProto, device: str) -> None:
        wiring = Wiring(model)
        self._input, self._outputs = model.graph.input[0].name, [it.name for it in model.graph.output]
        self._constants: dict[str, Any] = {"": None}
        self._steps: list[tuple[Callable[..., Any], list[str], list[str]]] = []
        for name in wiring.constants:
            self._keep(name, torch.tensor(wiring.value(name), device=device))
        for node in wiring.nodes:
            settings = {it.name: onnx.helper.get_attribute_value(it) for it in node.attribute}
            operator, inputs = partial(_OPERATORS[node.op_type], **settings), list(node.input)
            if node.op_type.startswith(_TAKE_NUMBERS):
                self._constants |= {f"{it}/host": wiring.value(it).tolist() for it in inputs[1:] if it}
                inputs[1:] = [it and f"{it}/host" for it in inputs[1:]]
            gate = wiring.made_by(inputs[-1], "Sigmoid") if node.op_type == "Mul" else None
            if gate is not None and gate.input[0] == inputs[0]:
                operator, inputs = partial(functional.silu), inputs[:1]
            if all(it in self._constants for it in inputs):
                self._keep(node.output[0], operator(*(self._constants[it] for it in inputs)))
            else:
                self._steps.append((operator, inputs, list(node.output)))
        needed = {*self._outputs, *(name for _, inputs, _ in self._steps for name in inputs)}
        self._steps = [step for step in self._steps if needed.intersection(step[2])]

    def _keep(self, name: str, value: Any) -> None:
        self._constants[name] = value.to(memory_format=torch.channels_last) if value.ndim == 4 else value

    def __call__(self, image: Any) -> list[Any]:
        values = self._constants | {self._input: image}
        for operator, inputs, outputs in self._steps:
            made = operator(*(values[name] for name in inputs))
            values.update(zip(outputs, made if isinstance(made, tuple) else [made], strict=True))
        return [values[name] for name in self._outputs]
