"""Cutting the graph in two, so that boxes are computed only where a class score passes.

The trunk gives the class logits and each level's features. Each level's box branch becomes a graph of its
own, for a small window of those features.
"""

import platform

import numpy as np
import onnx
from onnx.helper import make_node, make_tensor_value_info

from engines.runtime.cpu.silu import with_quick_silu
from engines.runtime.cpu.unsigned import to_unsigned
from engines.runtime.cpu.upsampling import with_late_upsampling
from engines.runtime.cpu.windows import WINDOW
from engines.runtime.graph import Wiring, rebuild
from engines.runtime.head import BOX_BINS, LOGITS


def _requantised(
    dequantise: onnx.NodeProto, wiring: Wiring
) -> tuple[list[onnx.NodeProto], dict[str, np.ndarray]]:
    """To float and back. OpenVINO folds this away, but with no Q to see it runs the next layer in float."""
    levels, scale, zero_point = dequantise.input
    nodes = [
        make_node("Cast", ["window"], ["window/float"], to=onnx.TensorProto.FLOAT),
        make_node("Sub", ["window/float", "window/zero"], ["window/steps"]),
        make_node("Mul", ["window/steps", scale], ["window/values"]),
        make_node("QuantizeLinear", ["window/values", scale, zero_point], [levels]),
    ]
    return nodes, {"window/zero": wiring.value(zero_point).astype(np.float32)}


def _tuned(model: onnx.ModelProto) -> onnx.ModelProto:
    # These rest on how OpenVINO fuses layers for x86.
    return with_late_upsampling(with_quick_silu(model)) if platform.machine() == "x86_64" else model


def lower(graph: bytes) -> list[bytes]:
    """The trunk, then a box branch for each level. Features and bins are channels-last."""
    model = onnx.shape_inference.infer_shapes(to_unsigned(onnx.load_from_string(graph)))
    wiring = Wiring(model)
    if BOX_BINS not in wiring.producer:  # A classifier.
        return [_tuned(model).SerializeToString()]
    types = {info.name: info.type.tensor_type for info in model.graph.value_info}
    trunk = wiring.upstream([LOGITS])
    in_trunk = {name for node in trunk for name in node.output}
    outputs, branches = [output for output in model.graph.output if output.name == LOGITS], []
    for level, flattened in enumerate(wiring.producer[BOX_BINS].input):
        bins = wiring.producer[flattened].input[0]
        (features,) = in_trunk.intersection(
            name for node in wiring.upstream([bins], stop=in_trunk) for name in node.input
        )
        entry = [make_node("Identity", ["window"], [features])]
        constants: dict[str, np.ndarray] = {}
        if dequantise := wiring.made_by(features, "DequantizeLinear"):
            features = dequantise.input[0]
            entry, constants = _requantised(dequantise, wiring)
        element = types[features].elem_type
        _, channels, height, width = (side.dim_value for side in types[features].shape.dim)
        handed = f"features{level}"
        trunk.append(make_node("Transpose", [features], [handed], perm=[0, 2, 3, 1]))
        outputs.append(make_tensor_value_info(handed, element, [1, height, width, channels]))
        nodes = [
            make_node("Transpose", [handed], ["window"], perm=[0, 3, 1, 2]),
            *entry,
            *wiring.upstream([bins], stop=[features]),
            make_node("Transpose", [bins], [BOX_BINS], perm=[0, 2, 3, 1]),
        ]
        window = make_tensor_value_info(
            handed, element, [1, min(height, WINDOW), min(width, WINDOW), channels]
        )
        result = make_tensor_value_info(BOX_BINS, onnx.TensorProto.FLOAT, None)
        branches.append(rebuild(model, nodes, constants, inputs=[window], outputs=[result]))
    parts = [_tuned(rebuild(model, trunk, outputs=outputs)), *branches]
    return [part.SerializeToString() for part in parts]
