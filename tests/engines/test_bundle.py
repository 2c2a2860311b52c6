import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from calibration.errors import LeafscoutError
from engines import Detector
from engines.runtime import bundle as module
from engines.runtime.bundle import SHIPPED, Bundle
from engines.runtime.manifest import Gate, Manifest


def small(precisions=("fp16", "int8"), gate="passed"):
    manifest = Manifest(
        name="m",
        labels=["pourriture grisé"],
        input_size=(64, 32),
        strides=[8],
        precisions=list(precisions),
        gate=gate and Gate(status=gate),
    )
    names = ["float.onnx", "selftest.npz", *["int8.onnx"] * ("int8" in precisions)]
    return Bundle(manifest, {name: name.encode() * 50 for name in names})


def test_survives_a_round_trip_and_saves_repeatably(tmp_path):
    small().save(tmp_path / "a")
    loaded = Bundle.load(tmp_path / "a")
    assert (loaded.manifest, loaded.files) == (small().manifest, small().files)
    small().save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize(
    ("precisions", "gate", "default"),
    [
        (["fp16", "int8"], "passed", "int8"),
        (["fp16", "int8"], "skipped", "fp16"),
        (["int8"], "skipped", "fp16"),
        (["fp32", "fp16"], None, "fp16"),
        (["fp32"], None, "fp32"),
    ],
)
def test_int8_is_the_default_only_after_the_gate(precisions, gate, default):
    assert small(precisions, gate).choose_precision() == default


def test_a_precision_that_was_not_built_is_refused():
    with pytest.raises(LeafscoutError, match="--precision int8"):
        small(["fp16"]).choose_precision("int8")


def test_damage_is_refused_or_harmless(tmp_path):
    path = tmp_path / "m.bundle"
    small().save(path)
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        for content in (whole[:place], whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :]):
            path.write_bytes(content)
            try:
                assert Bundle.load(path).files == small().files
            except LeafscoutError as error:
                refused += str(path) in str(error)
    assert refused > len(whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "upgrade"),
        ({"input_size": [99999, 32]}, "input_size"),
        ({"input_size": [65, 32]}, "multiples of 32"),
        ({"strides": []}, "strides"),
    ],
)
def test_a_manifest_that_cannot_be_used_says_why(tmp_path, change, message):
    with zipfile.ZipFile(tmp_path / "m", "w") as archive:
        archive.writestr("manifest.json", json.dumps(small().manifest.model_dump() | change))
    with pytest.raises(LeafscoutError, match=message):
        Bundle.load(tmp_path / "m")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_format_1_bundle_from_before_classifiers_opens_whole_and_passes_its_self_test(precision):
    """The file holds a few layers of seeded noise. Never write it again."""
    path = Path(__file__).with_name("format-1.bundle")
    with Detector(path, precision, backend="cpu") as detector, zipfile.ZipFile(path) as archive:
        written = json.loads(archive.read("manifest.json"))
        assert detector.bundle.manifest.model_dump(mode="json", include=set(written)) == written
        assert detector.bundle.model_id == "tiny@c595d4"


def test_the_size_limit_is_checked_before_unpacking(tmp_path, monkeypatch):
    small().save(tmp_path / "m")
    monkeypatch.setattr(module, "MAX_BUNDLE_BYTES", 1000)
    with pytest.raises(LeafscoutError, match="limit"):
        Bundle.load(tmp_path / "m")


def test_an_unknown_name_lists_the_shipped_ones():
    with pytest.raises(LeafscoutError, match="strawberry"):
        Bundle.load("strawbery")


def test_the_shipped_bundle_is_small_gated_and_free_of_pickles():
    bundle = Bundle.load("strawberry")
    assert (SHIPPED / "strawberry.bundle").stat().st_size < 15e6
    assert bundle.choose_precision() == "int8"
    with np.load(io.BytesIO(bundle.files["selftest.npz"]), allow_pickle=False) as arrays:
        assert {name: arrays[name].ndim for name in arrays} == {"frame": 3, "float": 2, "int8": 2}
