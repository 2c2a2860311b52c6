"""The build as users run it, on a real checkpoint and real photos."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from onnx.helper import make_node
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from ultralytics import YOLO

from calibration.boxes import iou
from calibration.images import read_image
from calibration.reader import read_dataset
from edge.main import main
from engines import Detector, LeafscoutError
from engines.builder import build as builder
from engines.builder.options import BuildOptions
from engines.builder.quantise import Quantiser
from engines.builder.report import render
from engines.models.checkpoint import load_checkpoint
from engines.runtime.bundle import Bundle
from engines.runtime.graph import rebuild
from tests.conftest import leafscout
from tests.engines.bundles import noise, random_model


@pytest.fixture(scope="module")
def dataset(shared):
    return read_dataset(shared / "data/strawberry")


def test_a_build_passes_the_gate_and_reports(built):
    bundle = Bundle.load(built)
    assert (bundle.manifest.gate.status, bundle.manifest.precisions) == ("passed", ["fp16", "int8"])
    assert bundle.manifest.input_size == (320, 320)
    assert len(bundle.manifest.thresholds) == 7
    page = built.with_suffix(".report.html").read_text()
    assert "INT8 passed the gate" in page
    assert page.count("data:image/") == 14
    assert "://" not in page


@pytest.mark.parametrize("size", [(419, 419), (1280, 720), (480, 854), (333, 517)])
def test_fp32_boxes_are_ultralytics_own(built, weights, dataset, size):
    frames = [cv2.resize(read_image(sample.image), size) for sample in dataset.split("test")[::14]]
    peer, agree = YOLO(weights), []
    with Detector(built, "fp32", backend="cpu") as detector:
        for frame, ours in zip(frames, detector.stream(frames), strict=True):
            theirs = peer.predict(frame, imgsz=320, rect=False, device="cpu", verbose=False)[0].boxes.numpy()
            overlaps = iou(theirs.xyxy, ours.xyxy) * (theirs.cls[:, None] == ours.class_ids)
            agree += [*(overlaps.max(axis=0, initial=0) > 0.97), *(overlaps.max(axis=1, initial=0) > 0.97)]
    assert len(agree) > 60
    assert np.mean(agree) >= 0.98


def coco_map(samples, results):
    def xywh(xyxy):
        return [*xyxy[:2], xyxy[2] - xyxy[0], xyxy[3] - xyxy[1]]

    labelled, predicted = [], []
    for image_id, (sample, found) in enumerate(zip(samples, results, strict=True)):
        for box, class_id in zip((sample.xyxy * (found.size * 2)).tolist(), sample.class_ids, strict=True):
            row = {"image_id": image_id, "category_id": class_id, "bbox": xywh(box), "area": 1, "iscrowd": 0}
            labelled.append(row | {"id": len(labelled) + 1})
        for box, class_id, score in zip(found.xyxy.tolist(), found.class_ids, found.scores, strict=True):
            predicted.append(
                {"image_id": image_id, "category_id": class_id, "bbox": xywh(box), "score": score}
            )
    truth = COCO()
    ids = [{"id": index} for index in range(len(samples))]
    truth.dataset = {"info": {}, "images": ids, "categories": ids[:7], "annotations": labelled}
    truth.createIndex()
    scorer = COCOeval(truth, truth.loadRes(predicted), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return scorer.stats[:2]


def test_eval_agrees_with_cocos_scorer_and_int8_loses_at_most_a_point(built, dataset):
    command = ["eval", built, "--data", dataset.root, "--split", "test", "--backend", "cpu", "--json"]
    fp32, int8 = (json.loads(leafscout(*command, "--precision", it).stdout) for it in ("fp32", "int8"))
    assert fp32["map50"] > 0.6
    assert fp32["map50_95"] - int8["map50_95"] <= 0.01
    samples = dataset.split("test")
    with Detector(built, "int8", backend="cpu", conf=0.001) as detector:
        expected = coco_map(samples, detector.stream(read_image(sample.image) for sample in samples))
    np.testing.assert_allclose([int8["map50_95"], int8["map50"]], expected, atol=0.002)


def test_eval_prints_a_table_without_torch(shared):
    program = "import sys, edge.main; sys.exit(edge.main.main(sys.argv[1:]) or 'torch' in sys.modules)"
    command = ["eval", "strawberry", "--backend", "cpu", "--data", shared / "data/strawberry-labelme"]
    shown = subprocess.check_output([sys.executable, "-c", program, *command], text=True)
    assert all(word in shown for word in ("Gray Mold", "mAP50-95", "Fitness", "Confusion"))


def test_the_user_says_what_a_small_object_is(shared, capsys):
    small = []
    for percent in ("0.5", "40", "100"):
        data = str(shared / "data/strawberry-labelme")
        assert main(["eval", "strawberry", "--data", data, "--small", percent, "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["small_percent"] == float(percent)
        small.append(report["small_objects"])
    assert 0 == small[0] < small[1] < small[2] == sum(it["objects"] for it in report["classes"])
    assert main(["eval", "strawberry", "--data", data, "--small", "500"]) == 1
    assert "--small is a percentage" in capsys.readouterr().err


def quick_build(weights, dataset, monkeypatch, quantiser, **options):
    """On a sixth of the validation split, with the layers in a fixed order of sensitivity."""
    monkeypatch.setattr(builder, "Quantiser", quantiser)
    monkeypatch.setattr(builder, "FLOAT_SHARES", (0, 0.04))
    monkeypatch.setattr(builder, "most_sensitive_first", lambda quantiser, *_: quantiser.layers)
    small = replace(dataset, splits={"train": dataset.split("train")[::90], "val": dataset.split("val")[::6]})
    return builder.build(load_checkpoint(weights), small, BuildOptions("<b>&", **options), {})


class SpoiltScales(Quantiser):
    def __init__(self, *args):
        super().__init__(*args)
        self.scales = {name: scale * 24 for name, scale in self.scales.items()}


class OneSpoiltScale(Quantiser):
    def __init__(self, model, *args):
        super().__init__(model, *args)
        tensor = next(node for node in model.graph.node if node.name == self.layers[1]).input[0]
        self.scales[tensor] = self.scales[tensor] * 64


class HalvedScores(Quantiser):
    def graph(self, float_layers=()):
        model = super().graph(float_layers)
        next(node for node in model.graph.node if "logits" in node.output).output[0] = "whole"
        # The logit of half the score is -log(1 + 2 exp(-x)).
        halving = [
            make_node("Sub", ["ln2", "whole"], ["turned"]),
            make_node("Softplus", ["turned"], ["soft"]),
            make_node("Neg", ["soft"], ["logits"]),
        ]
        return rebuild(model, [*model.graph.node, *halving], {"ln2": np.log(np.float32(2))})


@pytest.mark.parametrize("quantiser", [SpoiltScales, HalvedScores])
def test_a_bad_int8_graph_is_refused_with_the_classes_that_lost(weights, dataset, monkeypatch, quantiser):
    with pytest.raises(LeafscoutError, match=r"(?s)fails the gate.*Leaf Spot: recall at \S+ fell"):
        quick_build(weights, dataset, monkeypatch, quantiser)


def test_over_budget_the_sensitive_layers_leave_int8_and_it_passes(weights, dataset, monkeypatch):
    built = quick_build(weights, dataset, monkeypatch, OneSpoiltScale, budget_points=4)
    assert "/model.1/conv/Conv" in built.bundle.manifest.gate.float_layers
    assert "<b>" not in render(built)


@pytest.fixture
def untrained(tmp_path):
    """A checkpoint and a dataset that need no shared files."""
    for split in ("train", "val"):
        for index, image in enumerate(noise((200, 150), 3)):
            for kind in ("images", "labels"):
                (tmp_path / "data" / kind / split).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(tmp_path / f"data/images/{split}/{index}.jpg"), image[0])
            (tmp_path / f"data/labels/{split}/{index}.txt").write_text(f"{index} 0.5 0.5 0.2 0.2\n")
    (tmp_path / "data/data.yaml").write_text(
        "train: images/train\nval: images/val\nnames: [rot, spot, mould]"
    )
    torch.save({"model": random_model("yolov8n-p2")}, tmp_path / "best.pt")
    return tmp_path


def test_skipping_the_gate_is_recorded_and_a_build_follows_its_images_exactly(untrained):
    def build(folder):
        out = untrained / folder / "m.bundle"
        options = ["--no-gate", "--imgsz", 160, "--frame", "1920x1080"]
        leafscout("build", untrained / "best.pt", "--data", untrained / "data", "--out", out, *options)
        return out

    first = build("first")
    bundle = Bundle.load(first)
    assert (bundle.manifest.gate.status, bundle.choose_precision()) == ("skipped", "fp16")
    assert (bundle.manifest.input_size, bundle.manifest.strides) == ((160, 96), [4, 8, 16, 32])
    assert build("again").read_bytes() == first.read_bytes()

    shutil.copy(untrained / "data/images/train/0.jpg", untrained / "data/images/train/1.jpg")
    options = BuildOptions("m", imgsz=160, frame=(16, 9), gate=False)
    changed = builder.build(
        load_checkpoint(untrained / "best.pt"), read_dataset(untrained / "data"), options, {}
    )
    assert changed.bundle.graph("fp32") == bundle.graph("fp32")
    assert changed.bundle.model_id != bundle.model_id


def test_without_the_gate_any_folder_of_photos_calibrates_whatever_its_names(untrained):
    odd = os.fsdecode(b"caf\xe9")
    photos = (untrained / "data/images/train").rename(untrained / odd)
    (photos / "0.jpg").rename(photos / f"{odd}.jpg")
    weights, out = (untrained / "best.pt").rename(untrained / f"{odd}.pt"), untrained / f"{odd}.bundle"
    options = ["--no-gate", "--imgsz", "64", "--precision", "fp16"]
    assert main(["build", str(weights), "--data", str(photos), "--out", str(out), *options]) == 0
    assert Bundle.load(out).manifest.name == "caf?"


def test_the_bundle_suppresses_boxes_at_the_overlap_that_it_was_built_with(untrained):
    out, options = (
        untrained / "m.bundle",
        ["--no-gate", "--imgsz", "64", "--precision", "fp16", "--iou", "0.1"],
    )
    assert (
        main(["build", f"{untrained}/best.pt", "--data", f"{untrained}/data", "--out", str(out), *options])
        == 0
    )
    frame = read_image(untrained / "data/images/val/0.jpg")
    with Detector(out, conf=0) as strict, Detector(out, conf=0, iou=0.7) as usual:
        assert 0 < len(strict(frame)) < len(usual(frame))


def test_class_folders_cannot_score_a_detector(untrained, capsys):
    for split, name in (("train", "Gray Mold"), ("val", "Leaf Spot")):
        shutil.copytree(untrained / "data/images" / split, untrained / "folders" / name)
    assert main(["eval", "strawberry", "--data", str(untrained / "folders")]) == 1
    assert "no boxes" in capsys.readouterr().err


def test_a_model_that_finds_nothing_cannot_pass_the_gate(untrained):
    model, data = load_checkpoint(untrained / "best.pt"), read_dataset(untrained / "data")
    with pytest.raises(LeafscoutError, match="cannot judge"):
        builder.build(model, data, BuildOptions("m", imgsz=64), {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "best.pt"], "names a checkpoint"),
        (["--out", "data.yaml"], "is not a bundle"),
        (["--out", "data.yaml/m.bundle"], "cannot write in"),
        (["--out", "new/"], "is a folder"),
        (["--out", "m", "--frame", "wide"], "1920x1080"),
        (["--out", "m", "--iou", "50"], "--iou is a share"),
    ],
)
def test_mistakes_are_refused_before_any_work(tmp_path, options, message):
    (tmp_path / "data.yaml").write_text("names: [rot]")
    done = leafscout("build", "best.pt", "--data", "data", *options, check=False, cwd=tmp_path)
    assert done.returncode
    assert message in done.stderr
