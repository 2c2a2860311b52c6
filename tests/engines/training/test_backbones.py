"""From a training step to a TensorRT engine. LEAFSCOUT_BACKBONES=all takes every network, and INT8 too."""

import os

import pytest
import torch

from edge.main import main
from engines.models.catalogue import ARCHITECTURES, least_side
from engines.models.classifier import Classifier, load_classifier
from tests.engines.training.conftest import COLOURS, photo

ALL = os.environ.get("LEAFSCOUT_BACKBONES") == "all"
NETWORKS = ARCHITECTURES if ALL else ("lddta", "mobilenetv2_100", "efficientnet_b0")
PRECISIONS = ("fp16", "int8") if ALL else ("fp16",)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_training_step_and_an_engine(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(6):
        label, colour = list(COLOURS.items())[number % 2]
        photo(
            tmp_path / "data" / ("train" if number < 4 else "val") / label / f"{number}.jpg", number, colour
        )
    side = max(least_side(name), 64)
    step = f"--model {name} --weights none --imgsz {side} --epochs 1 --threads {torch.get_num_threads()}"
    assert main(f"train tomato-transfer {step} --device cpu --data data --out run".split()) == 0

    torch.manual_seed(0)
    before = Classifier(name, list(COLOURS), side).network.head.weight
    after = load_classifier(tmp_path / "run" / "weights" / "best.pt").network.head.weight
    assert (after - before).abs().max().item() == pytest.approx(
        0.001, rel=0.1
    )  # Adam's first step is its rate.

    build = "build run/weights/best.pt --data data --no-gate --out net.bundle"
    assert main([*build.split(), "--precision", ",".join(PRECISIONS)]) == 0
    assert main(["compile", "net.bundle", "--sm", "86"]) == 0
    assert [engine.stat().st_size > 100_000 for engine in tmp_path.glob("*.engine")] == [True] * len(
        PRECISIONS
    )
