import csv
import json
import subprocess
import time
from dataclasses import replace

import pytest
import torch

from calibration.errors import LeafscoutError
from calibration.reader import read_dataset
from edge.main import main
from engines.models.checkpoint import load_checkpoint, read_checkpoint
from engines.training import folder
from engines.training.data import read_backgrounds
from engines.training.folder import best_epoch
from engines.training.hardware import choose_hardware
from engines.training.run import train
from engines.training.trainer import turn
from tests.conftest import LEAFSCOUT
from tests.engines.training.conftest import COLOURS, TINY, tiny_recipe

CPU = choose_hardware("cpu", 1, allow_bfloat16=False)


def command(data, out, *more):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in TINY.items()]
    where = ["--device=cpu", "--threads=1", f"--data={data}", f"--out={out}"]
    return ["train", "strawberry-cpu", *flags, *where, *map(str, more)]


def history(out):
    return list(csv.DictReader((out / "results.csv").read_text().splitlines()))


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def test_a_killed_run_resumes_with_the_same_command(ovals, healthy, tmp_path, capsys):
    out, before = tmp_path / "run [1]", contents(ovals)
    arguments = command(ovals, out, "--backgrounds", healthy, "--epochs=4", "--no-p2", "--batch=12", "--json")
    arguments += ["--optimizer=AdamW"]
    with subprocess.Popen([LEAFSCOUT, *arguments], stdout=subprocess.PIPE) as process:
        deadline = time.monotonic() + 600
        # In the middle of the second save or, if that slips by, just after it.
        while not (out / "weights" / "best.pt").exists():
            if (out / "weights" / "last.pt").exists() and any(out.glob(".*.partial")):
                break
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        process.kill()
        assert process.stdout.read() == b""
    first = read_checkpoint(out / "state.pt")["history"][0]

    assert main(arguments) == 0
    result = json.loads(capsys.readouterr().out)
    assert read_checkpoint(out / "state.pt")["history"][0] == first
    assert [(row["epoch"], bool(row["fitness"])) for row in history(out)] == [
        ("1", False),
        ("2", True),
        ("3", False),
        ("4", True),
    ]
    assert list(load_checkpoint(out / result["weights"]).names.values()) == list(COLOURS)
    assert not any(out.rglob(".*.partial"))
    assert contents(ovals) == before
    held_out, trained = (set(contents(out / name).values()) for name in ("held-out", "data/images"))
    assert (len(held_out), len(held_out & trained), len(trained & set(contents(healthy).values()))) == (
        2,
        0,
        3,
    )

    (out / "weights" / "best.pt").unlink()
    assert main(arguments) == 0
    assert json.loads(capsys.readouterr().out) == result
    assert (out / "weights" / "best.pt").exists()

    assert main([*arguments, "--no-cafm"]) == 1
    assert "cafm True, not False" in capsys.readouterr().err
    (healthy / "0.png").unlink()
    assert main(arguments) == 1
    assert "other photos" in capsys.readouterr().err


def test_a_resumed_run_ends_with_the_same_weights(ovals, tmp_path, monkeypatch, untrained_teachers):
    recipe, dataset = tiny_recipe(teacher="test_resnet", p2=False, cafm=False, epochs=2), read_dataset(ovals)
    train(recipe, dataset, None, CPU, tmp_path / "whole")
    save = folder.save

    def stop_after_the_state(path, content):
        save(path, content)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folder, "save", stop_after_the_state)
        train(recipe, dataset, None, CPU, tmp_path / "resumed")
    train(recipe, dataset, None, CPU, tmp_path / "resumed")

    whole, resumed = (read_checkpoint(tmp_path / name / "state.pt") for name in ("whole", "resumed"))
    for part in ("model", "ema", "projector"):
        torch.testing.assert_close(resumed[part], whole[part], atol=0, rtol=0)
    assert whole["history"][-1]["teacher_loss"] < whole["history"][0]["teacher_loss"]


def test_yolo11_trains_in_bfloat16_and_saves_its_average(ovals, healthy, tmp_path, untrained_teachers):
    recipe = tiny_recipe(model="yolo11", p2=False, cafm=False, optimizer="SGD", epochs=1, batch=8)
    recipe = recipe.model_copy(update={"teacher": "test_resnet"})
    hardware = replace(CPU, bfloat16=True)
    computed = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda _, __, y: computed.add(getattr(y, "dtype", None))
    ):
        train(recipe, read_dataset(ovals), read_backgrounds(healthy), hardware, tmp_path / "run")
    assert torch.bfloat16 in computed
    average = read_checkpoint(tmp_path / "run" / "state.pt")["ema"]
    saved = load_checkpoint(tmp_path / "run" / "weights" / "best.pt").state_dict()
    torch.testing.assert_close(saved, average, rtol=1e-3, atol=1e-6)


def test_the_recipes_optimizer_class_weight_and_balance_reach_the_run(ovals, tmp_path):
    for number in (1, 3, 5):  # This leaves one photo of the second class to four of the first.
        (ovals / f"images/train/{number}.jpg").unlink()
        (ovals / f"labels/train/{number}.txt").unlink()
    recipe = tiny_recipe(p2=False, cafm=False, epochs=1, optimizer="Muon", class_weight=2.5, balance=True)
    train(recipe, read_dataset(ovals), None, CPU, tmp_path / "run")
    states = read_checkpoint(tmp_path / "run/state.pt")["optimizer"]["state"].values()
    assert {"mean" in it for it in states} == {True, False}  # Muon's momentum, and AdamW's.
    assert "cls: 2.5" in (tmp_path / "run/args.yaml").read_text().splitlines()
    assert len(list((tmp_path / "run/data/images/train").iterdir())) == 6


def test_a_run_with_a_key_that_is_no_more_is_refused(tmp_path):
    state = folder.read_state(tmp_path, tiny_recipe(), "")
    state["recipe"]["retired"] = 1
    folder.save(tmp_path / "state.pt", state)
    with pytest.raises(LeafscoutError, match="another version"):
        folder.read_state(tmp_path, tiny_recipe(), "")


def test_boxes_turn_with_their_image():
    batch = {"img": torch.zeros(1, 1, 10, 10), "bboxes": torch.tensor([[0.2, 0.7, 0.2, 0.4]])}
    batch["img"][..., 5:9, 1:3] = 1
    batch["semantic_mask"] = batch["img"][:, 0].clone()
    turn(batch)
    assert torch.equal(batch["semantic_mask"], batch["img"][:, 0])
    x, y, width, height = (batch["bboxes"][0] * 10).round().int().tolist()
    assert batch["img"][..., y - height // 2 : y + height // 2, x - width // 2 : x + width // 2].sum() == 8


def test_the_best_epoch_is_the_fittest_validated_one():
    rows = [
        {"epoch": 1, "fitness": 0.2},
        {"epoch": 2, "fitness": 0.5},
        {"epoch": 3},
        {"epoch": 4, "fitness": 0.4},
    ]
    assert best_epoch(rows)["epoch"] == 2
    assert best_epoch(rows[2:3]) is None


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_needs_the_instructions_and_the_recipes_consent(native, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert choose_hardware("cpu", None, allow_bfloat16=True).bfloat16 == native
    assert not choose_hardware("cpu", None, allow_bfloat16=False).bfloat16


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--out={data}/run", "inside the dataset"),
        ("--out={data}/..", "holds other files"),
        ("--backgrounds={data}/labels", "not a folder with photos"),
        ("--device=99", "not on this machine"),
        ("--epochs=0", "epochs: "),
        ("--weights={data}/data.yaml", "not a PyTorch checkpoint"),
        ("--teacher=resnet17", "timm has no model"),
    ],
)
def test_a_mistake_is_explained(flag, message, ovals, tmp_path, capsys):
    before = contents(ovals)
    assert main(command(ovals, tmp_path / "run", flag.format(data=ovals))) == 1
    assert message in capsys.readouterr().err
    assert contents(ovals) == before


def test_two_runs_cannot_share_a_folder(tmp_path):
    with (
        folder.claim(tmp_path),
        pytest.raises(LeafscoutError, match="Another process"),
        folder.claim(tmp_path),
    ):
        pass


def test_a_recipe_can_be_printed_to_copy_it(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--print", "tomato-c47"])
    assert "lr: 0.0024" in capsys.readouterr().out
