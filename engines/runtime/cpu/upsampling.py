"""Convolving before upsampling, where the neck does it after: the same sums, from a quarter of the pixels."""

import numpy as np
import onnx
from onnx.helper import make_node

from engines.runtime.cpu.shapes import shapes
from engines.runtime.graph import Wiring, attribute, rebuild


def _enlargement(wiring: Wiring, conv: onnx.NodeProto) -> tuple[onnx.NodeProto, str] | None:
    """For an INT8 1x1 convolution over an upsampled tensor and one other: the Resize, and that other."""
    concat = wiring.made_by(conv.input[0], "Concat")
    plain = [attribute(conv, it) for it in ("kernel_shape", "strides", "group")] == [[1, 1], [1, 1], 1]
    if not (
        plain and concat and len(concat.input) == 2 and wiring.made_by(conv.input[1], "DequantizeLinear")
    ):
        return None
    resize = wiring.made_by(concat.input[0], "Resize")
    return (resize, concat.input[1]) if resize and attribute(resize, "mode") == b"nearest" else None


def with_late_upsampling(model: onnx.ModelProto) -> onnx.ModelProto:
    """Takes what `to_unsigned` gives."""
    wiring, shape_of = Wiring(model), shapes(model)
    nodes: list[onnx.NodeProto] = []
    constants: dict[str, np.ndarray] = {}
    for node in wiring.nodes:
        if node.op_type != "Conv" or (found := _enlargement(wiring, node)) is None:
            nodes.append(node)
            continue
        (resize, fine), name = found, node.output[0]
        levels, *scaling = wiring.producer[node.input[1]].input
        halves = np.split(wiring.value(levels), [shape_of[resize.input[0]][1]], axis=1)
        for part, half in zip(("coarse", "fine"), halves, strict=True):
            constants[f"{name}/{part}/q"] = half
            nodes.append(
                make_node("DequantizeLinear", [f"{name}/{part}/q", *scaling], [f"{name}/{part}/dq"], axis=0)
            )
        enlarge = make_node("Resize", [f"{name}/coarse", *resize.input[1:]], [f"{name}/enlarged"])
        enlarge.attribute.extend(resize.attribute)
        nodes += [
            make_node("Conv", [resize.input[0], f"{name}/coarse/dq"], [f"{name}/coarse"]),
            enlarge,
            make_node("Conv", [fine, f"{name}/fine/dq", *node.input[2:]], [f"{name}/fine"]),
            make_node("Add", [f"{name}/fine", f"{name}/enlarged"], [name]),
        ]
    model = rebuild(model, nodes, constants)
    return rebuild(model, Wiring(model).upstream(output.name for output in model.graph.output))
