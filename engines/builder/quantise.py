"""The INT8 graph: symmetric Q/DQ, placed so that TensorRT can stay in INT8 from layer to layer.

Weights have a scale per filter, and biases stay float. A convolution's input is quantised, never the step
to its SiLU. So are both sides of a residual add. Tensors that meet in a Concat, or pass a MaxPool or a
Resize, share one scale. The head's last convolutions stay float.
"""

from collections.abc import Collection

import numpy as np
import onnx
from onnx.helper import make_node

from engines.builder.activations import Activations
from engines.runtime.graph import MOVES_VALUES, Wiring, rebuild
from engines.runtime.head import BOX_BINS


def _as_scale(limit: np.ndarray | float) -> np.ndarray:
    """A scale that FP16 holds exactly, so that every lowering does the same arithmetic."""
    return np.clip(np.asarray(limit) / 127, 2.0**-16, 2.0**15).astype(np.float16).astype(np.float32)


class Quantiser:
    """`fp32_nodes` are left alone. `layers` names the convolutions that can be INT8."""

    def __init__(self, model: onnx.ModelProto, activations: Activations, fp32_nodes: Collection[str]) -> None:
        self._model, self._wiring, self._fp32_nodes = model, Wiring(model), fp32_nodes
        convolutions = [node for node in self._wiring.nodes if node.op_type == "Conv"]
        inner = {node.name for node in self._wiring.upstream(conv.input[0] for conv in convolutions)}
        self._convolutions = [
            node for node in convolutions if node.name in inner and node.name not in fp32_nodes
        ]
        self.layers = [node.name for node in self._convolutions]
        self.scales: dict[str, np.ndarray] = {}
        unclipped = self._class_branch_inputs()
        for group in self._groups(self._tensors_for(self._convolutions)):
            limit = max([activations.best_range(group), *(activations.peaks[it] for it in group & unclipped)])
            self.scales |= dict.fromkeys(group, _as_scale(limit))
        # A camera may see brighter things than any calibration image held.
        self.scales[convolutions[0].input[0]] = _as_scale(1.0)

    def graph(self, float_layers: Collection[str] = ()) -> onnx.ModelProto:
        """The Q/DQ graph, with `float_layers` left out of INT8."""
        chosen = {node.name: node for node in self._convolutions if node.name not in float_layers}
        tensors = self._tensors_for(chosen.values())
        nodes: list[onnx.NodeProto] = []
        constants: dict[str, np.ndarray] = {}
        for original in self._wiring.nodes:
            node = onnx.NodeProto()
            node.CopyFrom(original)
            if node.name in chosen or self._carries_int8(node, tensors):
                node.input[:] = [f"{name}/dq" if name in tensors else name for name in node.input]
            if node.name in chosen:
                nodes.append(self._weights(node, constants))
            nodes.append(node)
            for name in filter(tensors.__contains__, node.output):
                constants |= {f"{name}/scale": self.scales[name], f"{name}/zero": np.array(0, np.int8)}
                shared = [f"{name}/scale", f"{name}/zero"]
                nodes.append(make_node("QuantizeLinear", [name, *shared], [f"{name}/q"], f"{name}/Q"))
                nodes.append(
                    make_node("DequantizeLinear", [f"{name}/q", *shared], [f"{name}/dq"], f"{name}/DQ")
                )
        return rebuild(self._model, nodes, constants)

    def _class_branch_inputs(self) -> set[str]:
        """Their rare large values are the findings, so clipping them lowers the best scores."""
        if BOX_BINS not in self._wiring.producer:
            return set()
        others = {node.name for node in self._wiring.upstream([BOX_BINS])}
        return {node.input[0] for node in self._convolutions if node.name not in others}

    def _weights(self, conv: onnx.NodeProto, constants: dict[str, np.ndarray]) -> onnx.NodeProto:
        weights = self._wiring.value(conv.input[1])
        scale = _as_scale(np.abs(weights).max(axis=(1, 2, 3)))
        levels = np.clip(np.rint(weights / scale[:, None, None, None]), -127, 127).astype(np.int8)
        name = conv.input[1] = f"{conv.name}/weights"
        parts = {f"{name}/q": levels, f"{name}/scale": scale, f"{name}/zero": np.zeros(len(scale), np.int8)}
        constants |= parts
        return make_node("DequantizeLinear", list(parts), [name], f"{name}/DQ", axis=0)

    def _operands(self, node: onnx.NodeProto) -> list[str]:
        """The inputs that must be INT8 for this node to carry INT8 through; none if it cannot."""
        if node.name in self._fp32_nodes:
            return []
        operands = [name for name in node.input if name in self._wiring.producer]
        return operands if node.op_type in MOVES_VALUES or (node.op_type == "Add" and operands[1:]) else []

    def _carries_int8(self, node: onnx.NodeProto, tensors: set[str]) -> bool:
        return node.output[0] in tensors and bool(self._operands(node))

    def _tensors_for(self, convolutions: Collection[onnx.NodeProto]) -> set[str]:
        tensors = {node.input[0] for node in convolutions}
        for node in reversed(self._wiring.nodes):
            if node.output[0] in tensors:
                tensors.update(self._operands(node))
        return tensors

    def _groups(self, tensors: set[str]) -> set[frozenset[str]]:
        group_of = {name: frozenset([name]) for name in tensors}
        for node in self._wiring.nodes:
            if node.op_type in MOVES_VALUES and self._carries_int8(node, tensors):
                joined = group_of[node.output[0]].union(*(group_of[name] for name in self._operands(node)))
                group_of |= dict.fromkeys(joined, joined)
        return set(group_of.values())
