"""Classifiers, from the checkpoint to `Detector` and `eval`."""

import io
import json
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
import torch

from calibration.images import read_image
from calibration.reader import read_dataset
from edge.main import main
from engines import Detector, LeafscoutError
from engines.builder import build as builder
from engines.builder.describe import describe
from engines.builder.options import BuildOptions
from engines.builder.quantise import Quantiser
from engines.models.classifier import Classifier, load_classifier, save_classifier
from engines.models.texture import TextureNet, save_texture
from engines.runtime.bundle import Bundle
from engines.runtime.letterbox import preprocess
from engines.runtime.texture import features
from engines.runtime.tiling import TiledDetector
from tests.engines.bundles import LABELS, noise, random_classifier, random_classifier_bundle
from tests.engines.tensorrt.conftest import cache, host_kernels, stand_in  # noqa: F401

COLOURS = dict(zip(LABELS, [(30, 30, 200), (30, 200, 30), (200, 30, 30)], strict=True))


def leaf(label, seed=0, size=(60, 60)):
    speckle = np.random.default_rng(seed).integers(-25, 25, (size[1], size[0], 3))
    return (speckle + COLOURS[label]).astype(np.uint8)


def softmax(model, frame):
    image = preprocess(frame, (model.imgsz,) * 2)[..., ::-1].copy()
    with torch.no_grad():
        return model(torch.from_numpy(image).permute(0, 3, 1, 2) / 255).softmax(1)[0].numpy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Class folders of three colours, and an LDDTA whose head is fitted to them."""
    folder = tmp_path_factory.mktemp("classifier")
    for split, seeds in (("train", range(2)), ("val", range(2, 6))):
        for label in LABELS:
            (folder / "data" / split / label).mkdir(parents=True)
            for seed in seeds:
                cv2.imwrite(str(folder / f"data/{split}/{label}/{seed}.png"), leaf(label, seed))
    torch.manual_seed(0)
    model = Classifier("lddta", LABELS, 190).eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    images = np.concatenate([preprocess(leaf(label), (190, 190)) for label in LABELS])[..., ::-1].copy()
    hidden = model.network.features(torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1)
    model.network.head.weight[:] = 4 * torch.linalg.pinv(hidden).T
    save_classifier(folder / "best.pt", model)
    return folder


@pytest.fixture(scope="module")
def bundle(folder):
    out = folder / "colours.bundle"
    assert main(["build", str(folder / "best.pt"), "--data", str(folder / "data"), "--out", str(out)]) == 0
    return out


def evaluate(capsys, bundle, data, *options):
    capsys.readouterr()
    assert main(["eval", str(bundle), "--data", str(data), "--backend", "cpu", *options]) == 0
    return capsys.readouterr().out


def test_a_classifier_is_built_gated_and_reported(bundle):
    loaded = Bundle.load(bundle)
    assert (loaded.manifest.task, loaded.manifest.format, loaded.choose_precision()) == (
        "classify",
        2,
        "int8",
    )
    assert loaded.manifest.accuracy["int8"]["accuracy"] == 1
    assert "INT8 passed the gate: accuracy" in bundle.with_suffix(".report.html").read_text()


def test_it_gives_one_box_the_whole_frame_and_is_never_tiled(folder, bundle):
    frame = leaf("spot", size=(900, 700))
    expected = softmax(load_classifier(folder / "best.pt"), frame)
    with Detector(bundle, "fp32", backend="cpu") as detector:
        for found in (detector(frame), *TiledDetector(detector, "on").stream([frame])):
            assert (found.labels, found.xyxy.tolist()) == (["spot"], [[0, 0, 900, 700]])
            np.testing.assert_allclose(found.scores, [expected.max()], atol=0.005)
        detector.conf = 0.999
        unsure = detector(frame)
    assert unsure.xyxy.shape == (0, 4)
    np.testing.assert_allclose(unsure.probabilities, expected, atol=0.005)


def test_efficientnet_gives_torchs_softmax_passes_its_self_test_and_is_under_15_mb(tmp_path):
    architecture = "efficientnet_b0"
    bundle, frame = random_classifier_bundle(architecture), noise((96, 96), 3)[2, 0]
    with Detector(bundle, "fp32", backend="cpu") as detector:
        expected = softmax(random_classifier(architecture), frame)
        np.testing.assert_allclose(detector(frame).probabilities, expected, atol=0.01)
    Detector(bundle, "int8", backend="cpu").close()
    bundle.save(tmp_path / "m")
    assert (tmp_path / "m").stat().st_size < 15e6


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_graph_that_has_lost_the_signal_fails_the_self_test_however_noisy_int8_is(bundle, precision):
    whole = Bundle.load(bundle)
    graph = onnx.load_from_string(whole.graph(precision))
    head = next(it for it in graph.graph.initializer if list(it.dims) == [3, 64])
    head.CopyFrom(onnx.numpy_helper.from_array(np.zeros((3, 64), np.float32), head.name))
    recorded, noisy = dict(np.load(io.BytesIO(whole.files["selftest.npz"]))), io.BytesIO()
    np.savez(noisy, **recorded | {"float": -recorded["int8"]})
    files = dict.fromkeys(["float.onnx", "int8.onnx"], graph.SerializeToString())
    with pytest.raises(LeafscoutError, match="self-test"):
        Detector(replace(whole, files=files | {"selftest.npz": noisy.getvalue()}), precision, backend="cpu")


@pytest.mark.parametrize(("release", "precision"), [("rtx1.7", "fp16"), ("10.3.0", "int8")])
def test_tensorrt_gives_the_cpus_probabilities(bundle, stand_in, release, precision):  # noqa: F811
    stand_in(release)
    results = []
    for backend in ("cpu", "tensorrt"):
        with Detector(bundle, precision, backend=backend) as detector:
            results.append(detector(leaf("mould", size=(320, 240))))
    assert (results[1].labels, results[1].xyxy.tolist()) == (["mould"], [[0, 0, 320, 240]])
    np.testing.assert_allclose(results[1].probabilities, results[0].probabilities, atol=0.03)


def test_eval_scores_class_folders(folder, bundle, capsys):
    assert "Accuracy: 1.0000 (12 of 12)" in evaluate(capsys, bundle, folder / "data")
    scores = json.loads(evaluate(capsys, bundle, folder / "data", "--map", "rot=spot", "--json"))
    assert scores["confusion"] == [[0, 0, 0], [4, 4, 0], [0, 0, 4]]
    assert (scores["accuracy"], scores["classes"][1]["recall"]) == (0.6667, 0.5)


def test_eval_scores_the_crops_of_boxes(bundle, tmp_path, capsys):
    for kind in ("images", "labels"):
        (tmp_path / kind / "val").mkdir(parents=True)
    cv2.imwrite(str(tmp_path / "images/val/a.png"), np.hstack([leaf("rot"), leaf("mould")]))
    cv2.imwrite(str(tmp_path / "images/val/empty.png"), leaf("spot"))
    (tmp_path / "labels/val/a.txt").write_text("0 .25 .5 .5 1\n1 .75 .5 .5 1\n2 .5 .5 .2 .2\n")
    (tmp_path / "data.yaml").write_text("val: images/val\nnames: [rot, fungus, stem]")
    shown = evaluate(capsys, bundle, tmp_path, "--map", "fungus=mould", "--map", "stem=")
    assert "the crops of 2 boxes" in shown
    assert "(2 of 2)" in shown
    assert main(["eval", str(bundle), "--data", str(tmp_path), "--map=rot=", "--map=fungus=", "--map=stem="])
    assert "nothing to score" in capsys.readouterr().err


class SpoiltScales(Quantiser):
    def __init__(self, *args):
        super().__init__(*args)
        self.scales = {name: scale * 500 for name, scale in self.scales.items()}


def test_a_bad_int8_graph_is_refused_and_fp16_remains(folder, monkeypatch):
    monkeypatch.setattr(builder, "Quantiser", SpoiltScales)
    monkeypatch.setattr(builder, "FLOAT_SHARES", (0, 0.04))
    dataset = read_dataset(folder / "data").for_labels(LABELS)
    with pytest.raises(builder.GateError, match=r"(?s)accuracy fell from 1.000.*--precision fp16") as raised:
        builder.build(load_classifier(folder / "best.pt"), dataset, BuildOptions("m"), {})
    with Detector(raised.value.fallback.bundle, backend="cpu") as detector:
        assert (detector.bundle.manifest.precisions, detector(leaf("rot")).labels) == (["fp16"], ["rot"])


def test_the_input_takes_the_frames_shape_where_the_network_allows():
    wide = BuildOptions("m", frame=(1920, 1080))
    assert describe(Classifier("mobilenetv2_100", LABELS, 224), wide).input_size == (224, 126)
    with pytest.raises(LeafscoutError, match="leave out --imgsz and --frame"):
        describe(Classifier("lddta", LABELS), wide)


def test_a_texture_model_computes_its_features_on_the_cpu(folder, tmp_path, stand_in):  # noqa: F811
    frames = [read_image(path) for path in sorted((folder / "data/train").glob("*/*"))]
    statistics = np.array([features(frame) for frame in frames])
    # The last frame lies outside the range of training.
    low, high = statistics[:-1].min(axis=0), statistics[:-1].max(axis=0) + 1e-3
    torch.manual_seed(0)
    model = TextureNet(LABELS, low, high).requires_grad_(False)
    for weights in model.parameters():
        weights[:] = torch.randn_like(weights).half()
    save_texture(tmp_path / "best.pt", model)
    out = tmp_path / "texture.bundle"
    assert main(["build", str(tmp_path / "best.pt"), "--data", str(folder / "data"), "--out", str(out)]) == 0
    expected = model.network(torch.from_numpy((statistics - low) / (high - low)).clamp(0, 1)).softmax(1)
    with Detector(out, backend="cpu") as detector:
        assert detector.bundle.manifest.precisions == ["fp16"]
        found = list(detector.stream(frames))
    np.testing.assert_allclose([it.probabilities for it in found], expected, atol=1e-4)
    assert found[0].xyxy.tolist() == [[0, 0, 60, 60]]
    stand_in()
    with Detector(out, backend="tensorrt") as detector:
        np.testing.assert_allclose([it.probabilities for it in detector.stream(frames)], expected, atol=0.01)
