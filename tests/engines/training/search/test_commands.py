"""The two commands, with real training, bundles and reports."""

import json
import shutil

import numpy as np
import pytest

from edge.main import main
from engines.training.recipe import load_recipe
from engines.training.search.measure import Bench
from tests.engines.training.search.conftest import PASSWORD

LDDTA = ["tomato-lddta", "--set", "imgsz=190", "--set", "epochs=1", "--set", "batch=4", "--threads", "1"]


@pytest.fixture
def run(capsys):
    def run(*args, status=0):
        """The JSON line, or the error."""
        returned, printed = main([*map(str, args), "--json"]), capsys.readouterr()
        assert returned == status, printed.err
        return json.loads(printed.out) if printed.out else printed.err

    return run


def test_tune_never_reads_the_test_split_or_keeps_the_password(run, folders, postgresql, tmp_path, caplog):
    for photo in folders.glob("test/*/*.jpg"):
        photo.write_bytes(photo.read_bytes()[:400])
    out = tmp_path / "out"
    command = ["tune", *LDDTA, "--data", folders, "--out", out, "--storage", postgresql, "--trials", 3]
    command += ["--factor", "optimizer=sgd,adam", "--factor", "mosaic=0,1"]
    report = run(*command)
    assert [it["stage"] for it in report["trials"]] == ["recipe", "optimizer", "random", "random", "random"]
    assert report["skipped"] == ["mosaic"]
    assert "batch" not in report["best"]["settings"]  # It was --set.
    assert report["best"]["fitness"] == max(it["fitness"] for it in report["trials"])
    assert load_recipe(out / "best.yaml").lr == report["best"]["settings"]["lr"]
    assert len(list(out.glob("*/weights/best.pt"))) == 5 and not list(out.glob("*/state.pt"))
    assert 'alt="Correlation matrix"' in (out / "report.html").read_text()
    written = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file()) + caplog.text.encode()
    assert PASSWORD[:4].encode() + b"@" not in written and b"s3cr%40" not in written

    assert run(*command) == run(*command, "--report-only") == report
    assert "dropout 0.0 (not 0.5)" in run(*command, "--set", "dropout=0.5", status=1)
    next(folders.glob("val/*/*.jpg")).unlink()
    assert "other photos" in run(*command, status=1)


def test_compare_trains_on_one_machine_and_measures_on_another(run, folders, tmp_path, monkeypatch):
    command = ["compare", *LDDTA, "--vary", "lr=0.001,0.01", "--seeds", "0,1", "--data", folders]
    assert len(run(*command, "--out", tmp_path / "gpu", "--train-only")["runs"]) == 4
    out = shutil.copytree(tmp_path / "gpu", tmp_path / "device", ignore=shutil.ignore_patterns("state.pt"))
    command += ["--out", out, "--measure-only", "--precision", "fp16", "--backend", "cpu"]
    report = run(*command)

    assert (report["split"], report["photos"], len(report["t_tests"])) == ("test", 6, 1)
    ranks = [entry["validation"]["accuracy"]["mean"] for entry in report["entries"]]
    assert ranks == sorted(ranks, reverse=True)
    for entry in report["entries"]:
        deployed, runs = entry["deployed"], {it["seed"]: it for it in entry["runs"]}
        assert np.trace(entry["confusion"]) / 12 == pytest.approx(
            entry["scores"]["accuracy"]["mean"], abs=1e-4
        )
        assert deployed["seed"] == max(runs, key=lambda seed: runs[seed]["validation"]["accuracy"])
        assert deployed["bytes"] > entry["parameters"] > 100_000
    evaluated = run("eval", deployed["bundle"], "--data", folders, "--split", "test", "--backend", "cpu")
    assert evaluated["accuracy"] == deployed["scores"]["accuracy"]
    page = (out / "report.html").read_text()
    assert "&lt;b&gt;green" in page and "<b>" not in page and page.count("<img") == 5

    # Nothing meets the test split twice, and what is elsewhere is named.
    monkeypatch.delattr(Bench, "_score")
    shutil.rmtree(out / "tomato-lddta_lr=0.01")
    again = run(*command, "--seeds", "0,1,2", status=1)
    assert [it["scores"] for it in again["entries"]] == [it["scores"] for it in report["entries"]]
    assert sum("seed 2" in line for line in again["missing"]) == 2
    assert sum("another machine" in line for line in again["missing"]) == 1

    # Another split of the same photos would test on what was trained on.
    seen = next(folders.glob("train/*/*.jpg"))
    seen.rename(folders / "test" / seen.parent.name / seen.name)
    assert "photos that they have seen" in run(*command, status=1)


def test_tune_keeps_to_validation_and_to_a_folder_of_its_own(run, folders, tmp_path):
    command = ["tune", "tomato-texture", "--data", folders, "--out", tmp_path / "out", "--method", "ofat"]
    command += ["--set=epochs=2", "--set=score_test=true", "--factor=folds=0,2", "--factor=keep=6"]
    report = run(*command)
    assert (len(report["trials"]), report["skipped"]) == (2, ["folds"])
    assert "test" not in json.loads((tmp_path / "out/trial-0/texture.json").read_text())
    assert "runs of the study 'tune-tomato-texture'" in run(*command, "--study", "other", status=1)


def test_compare_takes_an_older_yolo(run, ovals, tmp_path):
    settings = ("model=yolov5", "p2=no", "cafm=no", "imgsz=64", "epochs=1", "batch=4", "optimizer=RAdam")
    settings += ("teacher=none",)
    command = ["compare", "strawberry-short", *(f"--set={it}" for it in settings), "--seeds", "0"]
    report = run(*command, "--data", ovals, "--out", tmp_path / "out", "--precision", "fp16", "--threads", 1)
    (entry,) = report["entries"]
    assert (report["metric"], report["split"], np.shape(entry["confusion"])) == ("map50", "val", (3, 3))
    assert entry["parameters"] == pytest.approx(2.5e6, rel=0.01)
    assert "figures flatter" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["tune", "--method", "tpe", "--factor", "lr=0.1"], "does not use --factor"),
        (["tune", "--method", "ofat", "--factor", "mosaic=0,1"], "Nothing is left to search"),
        (["tune", "--set", "weights=typo.pt"], "typo.pt is not a file"),
        (["tune", "--factor", "weights=none,typo.pt"], "typo.pt is not a file"),
        (["tune", "--report-only"], "has no trials"),
        (["compare", "--metric", "map50"], "have no map50"),
        (["compare", "--measure-only"], "none of these runs"),
    ],
)
def test_mistakes_are_explained(run, folders, tmp_path, args, message):
    assert message in run(*args, "tomato-lddta", "--data", folders, "--out", tmp_path / "out", status=1)


def test_nothing_is_written_into_the_dataset(run, folders):
    run("compare", "tomato-lddta", "--data", folders, "--out", folders / "runs", status=1)
    assert not (folders / "runs").exists()
