"""The parts of the GPU script that need no GPU."""

import sys

import numpy as np
import onnx
import pytest
import torch

from benchmarks.gpu.__main__ import run_step
from benchmarks.gpu.network import Network
from benchmarks.gpu.speed import agreement
from engines import Detections
from engines.builder.reference import Reference
from engines.runtime.bundle import Bundle
from engines.runtime.letterbox import preprocess
from tests.engines.tensorrt.tiny import picture, tiny_bundle


@pytest.mark.parametrize(("name", "precision", "share"), [("strawberry", "fp32", 1e-4), (None, "int8", 0.02)])
def test_the_stand_in_computes_the_bundles_graph(name, precision, share):
    bundle = Bundle.load(name) if name else tiny_bundle()
    graph = onnx.load_from_string(bundle.graph(precision))
    image = preprocess(picture(1), bundle.manifest.input_size)
    for got, wanted in zip(
        Network(graph, "cpu")(torch.from_numpy(image)), Reference(graph)(image), strict=True
    ):
        assert np.sqrt(np.mean((got.numpy() - wanted) ** 2)) < share * wanted.std()


def test_a_twin_has_the_same_place_and_class():
    def found(lefts, classes):
        xyxy = np.array([[left, 0, left + 100, 100] for left in lefts], np.float32).reshape(-1, 4)
        return Detections(xyxy, np.ones(len(lefts)), np.array(classes), (), (900, 100))

    ours = [found([0, 200, 400], [0, 0, 0]), found([], [])]
    theirs = [found([1, 220, 400], [0, 0, 1]), found([0], [0])]
    assert agreement(ours, theirs) == {"ours": 3, "theirs": 4, "same": 1}


@pytest.mark.parametrize(
    ("code", "timeout_s", "outcome"),
    [("pass", 120, "passed"), ("1 / 0", 120, "FAILED"), ("import signal; signal.pause()", 0.1, "TIMED OUT")],
)
def test_a_step_stops_at_its_first_failure_and_keeps_a_log(tmp_path, code, timeout_s, outcome):
    commands = [[sys.executable, "-c", it] for it in (code, "print('second')")]
    assert run_step(commands, tmp_path / "log", timeout_s) == outcome
    assert ("second" in (tmp_path / "log").read_text()) == (outcome == "passed")
