import csv
import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from calibration.errors import LeafscoutError
from calibration.images import read_image
from calibration.reader import read_dataset
from edge.main import main
from engines.models.classifier import Backbone, Classifier, load_classifier, save_classifier
from engines.runtime.letterbox import preprocess
from engines.training.base import Diverged
from engines.training.classifier import photos, schedule, trainer
from engines.training.classifier.augment import GREY, augment
from engines.training.classifier.start import start_from
from engines.training.hardware import choose_hardware
from engines.training.recipe import find_recipe, load_recipe
from engines.training.run import train
from tests.engines.training.conftest import COLOURS, photo

CPU = choose_hardware("cpu", 1, allow_bfloat16=False)
STILL = {"flip": False, "rotate": 0, "crop": 0, "jitter": 0}


def recipe(**changes):
    tiny = {"model": "mobilenetv2_100", "weights": "none", "imgsz": 32, "epochs": 3, "batch": 4}
    return load_recipe(find_recipe("tomato-transfer"), tiny | changes)


def same(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.parameters(), other.parameters(), strict=True))


@pytest.fixture
def leaves(tmp_path):
    """Class folders of 9 and 4 photos."""
    root = tmp_path / "mes feuilles"
    for number in range(13):
        name, colour = list(COLOURS.items())[number % 2]
        photo(root / ("train" if number < 9 else "val") / name / f"{number}.jpg", number, colour)
    return root


def test_the_command_trains_a_classifier_that_tells_the_classes_apart(leaves, tmp_path, capsys):
    out = tmp_path / "run"
    flags = ["--imgsz=190", "--epochs=10", "--batch=3", "--device=cpu", "--threads=1", "--json"]
    command = ["train", "tomato-lddta", f"--data={leaves}", f"--out={out}", *flags]
    assert main(command) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["accuracy"] == 1
    assert len(list(csv.DictReader((out / "results.csv").read_text().splitlines()))) == 10

    model = load_classifier(out / "weights" / "best.pt")
    assert model.names == tuple(COLOURS)
    samples = read_dataset(leaves).split("val")
    bgr = np.concatenate([preprocess(read_image(sample.image), (190, 190)) for sample in samples])
    logits = model(torch.from_numpy(bgr[..., ::-1].copy()).permute(0, 3, 1, 2) / 255)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([one.class_ids[0] for one in samples]))
    assert loss.item() == pytest.approx(result["val_loss"], abs=0.005)

    (out / "weights" / "best.pt").unlink()
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out) == result
    assert same(load_classifier(out / "weights" / "best.pt"), model)
    assert main([*command, "--seed=1"]) == 1
    assert main(["train", "strawberry-short", *command[2:4]]) == 1
    assert "a run with model lddta" in capsys.readouterr().err


def test_a_stopped_run_ends_as_an_unbroken_one_does(leaves, tmp_path, monkeypatch):
    def stop(row):
        if row["epoch"] == 2:
            raise KeyboardInterrupt

    dataset, settings = read_dataset(leaves), recipe(optimizer="nadam", bars=0.5)
    train(settings, dataset, None, CPU, tmp_path / "whole")
    monkeypatch.setattr(trainer, "SAVE_EVERY_S", 0)
    with pytest.raises(KeyboardInterrupt):
        train(settings, dataset, None, CPU, tmp_path / "cut", stop)
    monkeypatch.setattr(photos, "ROOM", 0)  # Photos that are read for each batch are the same photos.
    rows = []
    train(settings, dataset, None, CPU, tmp_path / "cut", rows.append)
    assert [row["epoch"] for row in rows] == [3]
    whole, cut = (torch.load(tmp_path / name / "state.pt")["model"] for name in ("whole", "cut"))
    assert all(torch.equal(whole[name], cut[name]) for name in whole)


def test_a_dataset_with_boxes_gives_their_crops(ovals):
    samples = read_dataset(ovals).split("val")
    ((images, labels),) = photos.Photos(samples, 32, torch.device("cpu"), 1).batches(torch.arange(4), 4)
    for image, label in zip(images, labels, strict=True):
        rgb = list(COLOURS.values())[label][::-1]
        oval = ((255 * image.flatten(1).T - torch.tensor(rgb)).abs() < 25).all(1)
        assert oval.float().mean() > 0.3  # Of the whole photo, letterboxed, it is under 0.15.


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "NAdam"])
def test_the_four_optimisers(name):
    optimizer = trainer.make_optimizer(recipe(optimizer=name.lower(), momentum=0.8), torch.nn.Linear(2, 2))
    weights, biases = optimizer.param_groups
    assert type(optimizer).__name__ == name
    assert (weights["momentum"] if name == "SGD" else weights["betas"][0]) == 0.8
    assert (weights["weight_decay"], biases["weight_decay"]) == (0.0001, 0)


def test_the_rate_halves_after_three_flat_epochs_and_the_run_stops_after_five():
    paper = recipe(epochs=100)
    history = [{"val_loss": loss} for loss in (3, 2, 2, 4, 3, 1, 2, 2, 2, 2, 2)]
    halvings = [0.001 / schedule.rates(paper, history[:done], 2)[0] for done in range(11)]
    assert halvings == [1, 1, 1, 1, 1, 2, 2, 2, 2, 4, 4]
    assert [schedule.finished(paper, history[:done]) for done in (10, 11)] == [False, True]
    assert not schedule.finished(recipe(epochs=100, patience=0), history)


def test_the_cosine_rises_and_then_falls_to_nothing():
    cosine = recipe(schedule="cosine", warmup_epochs=1, epochs=10)
    rates = [rate for done in range(10) for rate in schedule.rates(cosine, [{}] * done, 20)]
    assert rates[:20] == sorted(rates[:20]) and rates[20:] == sorted(rates[20:], reverse=True)
    assert rates[0] < 1e-4 and max(rates) > 9e-4 and 0 < rates[-1] < 1e-6


def test_augmentation_does_only_what_is_asked():
    torch.manual_seed(0)
    image = torch.rand(3, 16, 16)
    batch = image.expand(64, -1, -1, -1)
    turns = [one.rot90(turn, (1, 2)) for one in (image, image.flip(2)) for turn in range(4)]

    def seen(**changes):
        shown = augment(batch, recipe(**STILL | changes))
        return {next((n for n, t in enumerate(turns) if one.allclose(t, atol=1e-4)), None) for one in shown}

    assert seen() == {0}
    assert seen(flip=True) == {0, 2, 4, 6}
    assert seen(flip=True, any_way_up=True) == set(range(8))
    assert seen(rotate=15) == seen(crop=0.3) == {0, None}
    assert seen(jitter=0.2) == {None}
    white = torch.ones(64, 3, 32, 32)
    assert augment(white, recipe(**STILL | {"crop": 0.5}))[..., 1:-1, 1:-1].min() > 0.95
    barred = augment(white, recipe(**STILL | {"bars": 1}))
    assert barred[:, 0, 0, 0].median() == pytest.approx(GREY) and barred[..., 16, 16].min() > 0.99


def test_imagenet_weights_that_are_cached_are_not_asked_for_again(tmp_path, monkeypatch):
    source, cached = Backbone("mobilenetv2_100"), tmp_path / "models--timm--mobilenetv2_100.ra_in1k"
    for folder in ("refs", "snapshots/abc"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text("abc")
    save_file(source.timm.state_dict(), cached / "snapshots/abc/model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.delattr("timm.models._hub.hf_hub_download")
    start_from(model := Classifier("mobilenetv2_100", "ab"), "imagenet")
    assert same(model.network.features, source)


def test_weights_that_cannot_be_fetched_are_named_with_their_host(monkeypatch):
    monkeypatch.setattr("engines.training.classifier.start.Backbone", None)
    with pytest.raises(LeafscoutError, match=r"weights at https://github\.com/.*xception"):
        start_from(Classifier("xception", "ab"), "imagenet")


def test_start_weights_from_timm_or_from_an_earlier_run(tmp_path):
    source, model = Backbone("mobilenetv2_100"), Classifier("mobilenetv2_100", "ab")
    save_file(source.timm.state_dict() | {"classifier.bias": torch.ones(1000)}, tmp_path / "a.safetensors")
    start_from(model, str(tmp_path / "a.safetensors"))
    assert same(model.network.features, source)

    save_classifier(tmp_path / "best.pt", model)
    saved = load_classifier(tmp_path / "best.pt")
    for names, keeps_head in (("ab", True), ("ac", False)):
        start_from(later := Classifier("mobilenetv2_100", names), str(tmp_path / "best.pt"))
        assert same(later.network.features, saved.network.features)
        assert same(later.network.head, saved.network.head) == keeps_head
    for name in ("best.pt", "a.safetensors"):
        with pytest.raises(LeafscoutError, match="does not hold lddta's weights"):
            start_from(Classifier("lddta", "ab"), str(tmp_path / name))
    (tmp_path / "a.safetensors").write_text("<html>")
    with pytest.raises(LeafscoutError, match="not a safetensors file"):
        start_from(model, str(tmp_path / "a.safetensors"))


def test_a_run_that_diverges_leaves_no_weights(leaves, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "augment", lambda images, _: images * torch.nan)
    with pytest.raises(Diverged, match="lower --lr"):
        train(recipe(), read_dataset(leaves), None, CPU, tmp_path / "run")
    assert not (tmp_path / "run" / "weights").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--mosaic=0", "a neural classifier's recipe has no key 'mosaic'"),
        ("--model=efficientnet", "choose from .*efficientnet_b0"),
        ("--imgsz=128", "at least 190"),
        ("--map=green=", "fewer than two classes"),
        ("--backgrounds={data}/val", "is for detectors"),
        ("--out={data}/run", "inside the dataset"),
    ],
)
def test_a_mistake_is_explained(flag, message, leaves, tmp_path, capsys):
    where = [f"--data={leaves}", f"--out={tmp_path / 'run'}"]
    assert main(["train", "tomato-lddta", *where, flag.format(data=leaves)]) == 1
    assert re.search(message, capsys.readouterr().err)
