"""Rewriting symmetric INT8 as the unsigned arithmetic that OpenVINO computes rightly.

Signed activations are miscomputed across a Concat. The usual cure, a zero point of 128, saturates on
processors without VNNI, which add pairs of products in 16 bits. But a SiLU is never below -0.28, so a zero
point of a few steps holds the same values, and the products stay small.
"""

import math
from collections import defaultdict

import numpy as np
import onnx
from onnx.helper import make_node

from engines.runtime.graph import MOVES_VALUES, Wiring, rebuild

_SILU_MINIMUM = -0.2785
_KEEPS_FLOOR = MOVES_VALUES | {
    *("QuantizeLinear", "DequantizeLinear", "Cast", "Transpose", "Split", "Reshape", "Flatten"),
    *("GlobalAveragePool", "ReduceMean"),
}
# Above this zero point, only 7-bit weights rule saturation out.
_SAFE_ZERO_POINT = 32


def _floors(wiring: Wiring, input_name: str) -> dict[str, float]:
    """For each tensor, a value that it cannot go below."""
    floors: dict[str, float] = defaultdict(lambda: -math.inf, {input_name: 0.0})
    for node in wiring.nodes:
        operands = [name for name in node.input if name and name not in wiring.constants]
        gates = [gate.input[0] for name in operands if (gate := wiring.made_by(name, "Sigmoid"))]
        floor = -math.inf
        if operands and node.op_type in _KEEPS_FLOOR:
            floor = min(floors[name] for name in operands)
        elif node.op_type in ("Relu", "Sigmoid", "HardSigmoid"):
            floor = 0.0
        elif node.op_type == "Clip" and node.input[1:] and node.input[1] in wiring.constants:
            floor = float(wiring.value(node.input[1]))
        elif node.op_type == "AveragePool":  # It may count its padding.
            floor = min(floors[operands[0]], 0.0)
        elif node.op_type == "Add":
            floor = sum(floors[name] for name in node.input)
        elif node.op_type == "Mul" and set(gates) & set(operands):
            floor = _SILU_MINIMUM
        elif node.op_type == "Mul" and gates:  # Squeeze and excitation only shrinks.
            floor = min(0.0, *(floors[name] for name in operands)) if len(operands) == 2 else -math.inf
        elif node.op_type == "Mul" and all(
            (wiring.value(name).min() if name in wiring.constants else floors[name]) >= 0
            for name in node.input
        ):
            floor = 0.0
        floors.update(dict.fromkeys(node.output, floor))
    return floors


def _zero_points(wiring: Wiring, input_name: str) -> dict[float, int]:
    """By scale, since the tensors that share a scale must share a zero point too."""
    floors = _floors(wiring, input_name)
    zero_points: dict[float, int] = defaultdict(int)
    for node in wiring.nodes:
        if node.op_type == "QuantizeLinear":
            scale = float(wiring.value(node.input[1]))
            zero_points[scale] = max(zero_points[scale], math.ceil(min(-floors[node.input[0]] / scale, 128)))
    return zero_points


def to_unsigned(model: onnx.ModelProto) -> onnx.ModelProto:
    """Edits the model's nodes in place. A float graph comes back as it was."""
    wiring = Wiring(model)
    zero_points = _zero_points(wiring, model.graph.input[0].name)
    stem: list[str] = next((node.input[:1] for node in wiring.nodes if node.op_type == "Conv"), [])
    pixels = {name for node in wiring.upstream(stem) for name in node.output}
    nodes, constants = [], {}
    for node in wiring.nodes:
        if node.op_type == "QuantizeLinear":
            source, scale = node.input[0], wiring.value(node.input[1])
            constants[node.input[2]] = np.array(zero_points[float(scale)], np.uint8)
            if source not in pixels and wiring.producer[source].op_type not in MOVES_VALUES:
                # uint8 now reaches beyond the signed graph's highest level.
                limits = {
                    f"{source}/bottom": scale * np.float32(-128),
                    f"{source}/top": scale * np.float32(127),
                }
                constants |= limits
                nodes.append(make_node("Clip", [source, *limits], [f"{source}/clipped"]))
                node.input[0] = f"{source}/clipped"
        elif node.op_type == "Conv" and (weights := wiring.made_by(node.input[1], "DequantizeLinear")):
            levels, scales = map(wiring.value, weights.input[:2])
            step = float(wiring.value(wiring.producer[node.input[0]].input[1]))
            if zero_points[step] > _SAFE_ZERO_POINT and levels.shape[1] > 1:
                constants[weights.input[0]] = np.rint(levels * (64 / 127)).astype(np.int8)
                constants[weights.input[1]] = scales * np.float32(127 / 64)
        nodes.append(node)
    return _without_second_rounding(rebuild(model, nodes, constants))


def _without_second_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """Drops a Q/DQ pair on values that were only moved since the last: OpenVINO would run it as a pass."""
    wiring = Wiring(model)
    for node in wiring.nodes:
        if (
            node.op_type != "QuantizeLinear"
            or (mover := wiring.producer[node.input[0]]).op_type not in MOVES_VALUES
        ):
            continue
        for dequantise in wiring.consumers[node.output[0]]:
            for reader in wiring.consumers[dequantise.output[0]]:
                reader.input[:] = [
                    mover.output[0] if it == dequantise.output[0] else it for it in reader.input
                ]
    return rebuild(model, wiring.upstream(output.name for output in model.graph.output))
