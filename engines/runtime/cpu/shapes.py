"""The shapes of a graph's inner tensors."""

import onnx


def shapes(model: onnx.ModelProto) -> dict[str, list[int]]:
    infos = onnx.shape_inference.infer_shapes(model).graph.value_info
    return {info.name: [side.dim_value for side in info.type.tensor_type.shape.dim] for info in infos}
