"""Which convolutions INT8 hurts most."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import onnx
from tqdm import tqdm

from engines.builder.quantise import Quantiser
from engines.builder.reference import Reference
from engines.runtime.graph import rebuild
from engines.runtime.head import BOX_BINS, LOGITS, decode, passing_anchors

Tensors = Mapping[str, np.ndarray]
# Images are taken together while their inner tensors fit in this.
MAX_HELD_BYTES = 1 << 30
# An anchor under this score, both before and after, adds next to nothing to the harm.
_LIKELY = 0.001


def _box_harm(exact: Tensors, moved: Tensors, table: np.ndarray) -> float:
    """How far the scores and the likely boxes move."""
    peaks = np.maximum(exact[LOGITS][0], moved[LOGITS][0])
    anchors = np.union1d(passing_anchors(peaks, _LIKELY), peaks.max(axis=0).argmax())
    before, after = (
        decode(anchors, it[LOGITS][0], it[BOX_BINS][0].T[anchors], table) for it in (exact, moved)
    )
    sides = np.tile(np.maximum(before.xyxy[:, 2:] - before.xyxy[:, :2], 1), 2)
    shift = (((after.xyxy - before.xyxy) / sides) ** 2).sum(axis=1)
    return float(((after.scores - before.scores) ** 2 + before.scores * shift).sum())


def _class_harm(exact: Tensors, moved: Tensors) -> float:
    """On the logits, since on training images the softmax is too sure to move."""
    return float((moved[LOGITS] - exact[LOGITS]).var())


def _affected(model: onnx.ModelProto) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes whose results Q/DQ changes, and the unchanged tensors that they read."""
    constants = {tensor.name for tensor in model.graph.initializer}
    nodes, changed = [], set[str]()
    for node in model.graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") or changed.intersection(node.input):
            nodes.append(node)
            changed.update(node.output)
    return nodes, {name for node in nodes for name in node.input if name} - changed - constants


def _rerun(model: onnx.ModelProto, held: Sequence[Tensors]) -> list[Tensors]:
    """The outputs for each image, computing only what differs from the float graph's `held` tensors."""
    nodes, needed = _affected(model)
    made = {name for node in nodes for name in node.output}
    outputs = [it for it in model.graph.output if it.name in made]
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, held[0][name].shape)
        for name in needed
    ]
    run = Reference(rebuild(model, nodes, inputs=inputs, outputs=outputs), quick=True)
    return [{**exact, **run.named({name: exact[name] for name in needed})} for exact in held]


def most_sensitive_first(
    quantiser: Quantiser, images: Sequence[np.ndarray], table: np.ndarray | None
) -> list[str]:
    """Quantises one layer at a time, and sees how far the results move. A classifier has no `table`."""
    layers = set(quantiser.layers)
    compare = _class_harm if table is None else partial(_box_harm, table=table)
    floating = quantiser.graph(layers)
    names = {it.name for it in floating.graph.output}
    for layer in layers:
        names |= _affected(quantiser.graph(layers - {layer}))[1]
    run = Reference(floating, sorted(names), quick=True)

    harms = dict.fromkeys(quantiser.layers, 0.0)
    held: list[Tensors] = []
    for number, image in enumerate(images, 1):
        held.append(dict(zip(sorted(names), run(image), strict=True)))
        if (
            number == len(images)
            or (len(held) + 1) * sum(it.nbytes for it in held[0].values()) > MAX_HELD_BYTES
        ):
            for layer in tqdm(quantiser.layers, "Ranking", leave=False, disable=None):
                harms[layer] += sum(map(compare, held, _rerun(quantiser.graph(layers - {layer}), held)))
            held = []
    return sorted(harms, key=harms.__getitem__, reverse=True)
