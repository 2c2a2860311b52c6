"""How large each tensor's values get on the calibration images."""

from collections.abc import Iterable

import numpy as np
import onnx

from engines.builder.reference import Reference
from engines.runtime.graph import Wiring

# A float32's upper 16 bits, less the sign, are its bin: 128 to the octave, with no range to choose first.
_FINITE_BINS = 0x7F80
_MAGNITUDES = ((np.arange(_FINITE_BINS, dtype=np.uint32) << 16) | 0x8000).view(np.float32).astype(np.float64)
_MAX_COUNTED = 200_000


def _silu_gates(wiring: Wiring) -> list[onnx.NodeProto]:
    """Each Sigmoid whose input and output go nowhere but into their own product."""
    return [
        node
        for node in wiring.nodes
        if node.op_type == "Sigmoid"
        and [reader.op_type for reader in wiring.consumers[node.output[0]]] == ["Mul"]
        and wiring.consumers[node.input[0]] == [node, *wiring.consumers[node.output[0]]]
    ]


class Activations:
    """The peak of each float tensor that a node makes, and the histogram of those that INT8 may hold."""

    def __init__(self, model: onnx.ModelProto, images: Iterable[np.ndarray]) -> None:
        floats = {
            info.name
            for info in [*onnx.shape_inference.infer_shapes(model).graph.value_info, *model.graph.output]
            if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        }
        # Two thirds of a YOLO's values are the inner steps of a SiLU, which are never quantised.
        silus = _silu_gates(Wiring(model))
        floats -= {node.output[0] for node in silus}
        names = [name for node in model.graph.node for name in node.output if name in floats]
        gated = {node.input[0] for node in silus}
        self.peaks = dict.fromkeys(names, 0.0)
        self._counts = {name: np.zeros(_FINITE_BINS) for name in names if name not in gated}
        run = Reference(model, names)
        for index, image in enumerate(images):
            for name, values in zip(names, run(image), strict=True):
                self._add(name, values.ravel(), index)

    def _add(self, name: str, values: np.ndarray, index: int) -> None:
        self.peaks[name] = float(np.max([self.peaks[name], values.max(), -values.min()]))
        if name not in self._counts:
            return
        # An odd step does not fall into line with the rows, whose lengths are even.
        step = values.size // _MAX_COUNTED | 1
        bins = values.view(np.uint32)[index % step :: step] >> 16 & 0x7FFF
        self._counts[name] += np.bincount(bins, minlength=_FINITE_BINS)[:_FINITE_BINS] * step

    def best_range(self, names: Iterable[str]) -> float:
        """The clipping point with the least squared error of rounding and clipping, for one shared scale."""
        counts = np.sum([self._counts[name] for name in names], axis=0)
        used = np.flatnonzero(counts)
        values, counts = _MAGNITUDES[used], counts[used]
        limits = values[-1] * np.linspace(0.02, 1, 197)
        steps = limits[:, None] / 127
        errors = (np.minimum(np.rint(values / steps), 127) * steps - values) ** 2
        return float(limits[(errors * counts).sum(axis=1).argmin()])
