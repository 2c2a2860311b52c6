"""A cheaper SiLU, for values that are rounded to INT8 straight afterwards.

OpenVINO's own takes an exponential and a division for each value, which is a quarter of YOLO11n's time.
But SiLU(x) is max(x, 0) less a bump, and t * (A - B * t) ** 8, with t = |x|, is within 0.006 of that bump:
about a tenth of a usual INT8 step. OpenVINO fuses the operations below into one loop, in which each constant
costs as much as an operation, so they are arranged to need few.
"""

import math

import numpy as np
import onnx
from onnx.helper import make_node

from engines.runtime.cpu.shapes import shapes
from engines.runtime.graph import Wiring, rebuild

_A, _B = 0.92703, 0.08022
_BUMP_ENDS = _A / _B
# Finer steps would show the error, and could take a level below zero.
_FINEST_STEP = 0.02
# Each rewritten layer costs 2 ms and 0.3 MiB for each stream that loads it. A smaller one gains too little.
_LEAST_VALUES = 50_000
# Scaled by this, the input gives twice the bump with no further factor.
_SCALE = _B * 2 ** (1 / 8)


class _Writer:
    """Appends nodes, with numbers as their constants."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}

    def __call__(self, op_type: str, *operands: str | float) -> str:
        name = f"silu/{len(self.nodes)}"
        inputs = [it if isinstance(it, str) else f"{name}/{index}" for index, it in enumerate(operands)]
        for input_name, it in zip(inputs, operands, strict=True):
            if not isinstance(it, str):
                self.constants[input_name] = np.array(it, np.float32)
        self.nodes.append(make_node(op_type, inputs, [name]))
        return name


def _silu(op: _Writer, x: str, top: float, unit: float) -> str:
    """SiLU(x), no higher than `top`, over `unit`."""
    highest = top
    for _ in range(50):  # The x whose SiLU is `top`.
        highest = (highest + top * (1 + np.exp(-highest))) / 2
    # These two join the convolution. The sign is turned so that the last steps are multiply-adds.
    z = op("Clip", op("Mul", x, -_SCALE), -_SCALE * highest, _SCALE * _BUMP_ENDS)
    t = op("Abs", z)
    power = op("Add", t, -_SCALE * _BUMP_ENDS)
    if highest > _BUMP_ENDS + 3:  # Far past its end, the bump rises again.
        power = op("Min", power, 0.0)
    for _ in range(3):
        power = op("Mul", power, power)
    return op("Mul", op("Add", op("Mul", power, t), op("Sub", z, t)), -0.5 / _SCALE / unit)


def _convolved(wiring: Wiring, name: str) -> str | None:
    """The convolution's output of which this tensor is the SiLU, if it is one."""
    if (product := wiring.made_by(name, "Mul")) is None:
        return None
    x, gate = product.input
    sigmoid = wiring.made_by(gate, "Sigmoid")
    return x if sigmoid and sigmoid.input[0] == x and wiring.made_by(x, "Conv") else None


def with_quick_silu(model: onnx.ModelProto) -> onnx.ModelProto:
    """Takes what `to_unsigned` gives, and edits its nodes in place."""
    wiring, op = Wiring(model), _Writer()
    large = {name for name, shape in shapes(model).items() if math.prod(shape) >= _LEAST_VALUES}
    for node in wiring.nodes:
        clip = wiring.made_by(node.input[0], "Clip") if node.op_type == "QuantizeLinear" else None
        x = clip and len(wiring.consumers[clip.input[0]]) == 1 and _convolved(wiring, clip.input[0])
        if not (clip and x and x in large and wiring.value(node.input[1]) >= _FINEST_STEP):
            op.nodes.append(node)
            continue
        top, step, zero_point = (float(wiring.value(it)) for it in (clip.input[2], *node.input[1:]))
        dequantise = wiring.consumers[node.output[0]][0]
        if [it.op_type for it in wiring.consumers[dequantise.output[0]]] == ["Add"]:
            # A residual sum joins the same loop, and is rounded itself.
            op.nodes.append(make_node("Identity", [_silu(op, x, top, 1)], dequantise.output))
            dequantise.output[0] += "/unused"
        else:
            levels = op("Add", _silu(op, x, top, step), zero_point + 0.5)
            op.nodes.append(make_node("Cast", [levels], node.output, to=onnx.TensorProto.UINT8))
    model = rebuild(model, op.nodes, op.constants)
    return rebuild(model, Wiring(model).upstream(output.name for output in model.graph.output))
