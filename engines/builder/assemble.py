"""Putting graphs into a bundle, with the results that its self-test expects."""

import cv2
import numpy as np
import onnx

from engines.builder.reference import Reference
from engines.runtime import selftest
from engines.runtime.bundle import SELF_TEST, Bundle, graph_file
from engines.runtime.classifier import pack
from engines.runtime.head import decode_outputs
from engines.runtime.letterbox import preprocess
from engines.runtime.manifest import Manifest


def _probe_frame(input_size: tuple[int, int]) -> np.ndarray:
    """Coloured blots of many sizes, in a frame that needs both resizing and padding."""
    width, height = input_size[0] * 3 // 4 + 1, input_size[1] * 2 // 3
    random = np.random.default_rng(0)
    frame = np.full((height, width, 3), (40, 120, 50), np.uint8)
    for size in np.geomspace(max(width, height) / 3, 2, 200):
        centre, axes = random.integers((width, height)), np.ceil(size * random.uniform(0.4, 1, 2)).astype(int)
        colour = random.integers((140, 230, 230))
        cv2.ellipse(
            frame, centre.tolist(), axes.tolist(), random.uniform(0, 180), 0, 360, colour.tolist(), -1
        )
    return frame


def _detector_test(manifest: Manifest, runs: dict[str, Reference]) -> bytes:
    frame, table = _probe_frame(manifest.input_size), manifest.anchors()
    expected = {}
    for precision, run in runs.items():
        logits, bins = run(preprocess(frame, manifest.input_size))
        expected[precision] = decode_outputs(logits, bins, table, 0.0)
    return selftest.record(frame, expected, table)


def _classifier_test(manifest: Manifest, runs: dict[str, Reference]) -> bytes:
    size = manifest.input_size
    frame = pack(np.random.default_rng(0).random(size[0])) if manifest.features else _probe_frame(size)
    images = [preprocess(it, size) for it in selftest.mirrored(frame)]
    logits = {precision: np.array([run(it)[0].ravel() for it in images]) for precision, run in runs.items()}
    return selftest.record_classes(frame, logits)


def assemble(manifest: Manifest, floating: onnx.ModelProto, int8: onnx.ModelProto | None = None) -> Bundle:
    graphs = {"fp32": floating} | ({} if int8 is None else {"int8": int8})
    runs = {precision: Reference(graph) for precision, graph in graphs.items()}
    test = (_classifier_test if manifest.task == "classify" else _detector_test)(manifest, runs)
    files = {graph_file(precision): graph.SerializeToString() for precision, graph in graphs.items()}
    return Bundle(manifest, files | {SELF_TEST: test})
