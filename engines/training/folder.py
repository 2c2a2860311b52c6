"""A run's folder. `state.pt` is its one record, replaced whole after each epoch; the rest is made from it."""

import csv
import fcntl
import io
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from pydantic import ValidationError

from calibration.errors import LeafscoutError
from calibration.files import write_atomically
from engines.models.checkpoint import read_checkpoint
from engines.training.base import BaseRecipe

STATE_VERSION = 1
MARKER = ".leafscout-run"


@contextmanager
def claim(out: Path) -> Iterator[None]:
    """Own `out` for the length of a run. The lock goes with the process, however that ends."""
    out.mkdir(parents=True, exist_ok=True)
    if not (out / MARKER).exists() and any(out.iterdir()):
        raise LeafscoutError(f"{out} holds other files than a training run's. Give --out a new folder")
    with (out / MARKER).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise LeafscoutError(
                f"Another process is training in {out}. Wait, or give another --out"
            ) from error
        for cut_short in [*out.glob(".*.partial"), *out.glob("weights/.*.partial")]:
            if cut_short.is_dir():
                shutil.rmtree(cut_short)
            else:
                cut_short.unlink()
        yield


def save(path: Path, content: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_atomically(path, buffer.getvalue())


def read_state(out: Path, recipe: BaseRecipe, data_digest: str) -> dict[str, Any]:
    """Where the run in `out` got to; with no `history` if it has not finished an epoch."""
    path = out / "state.pt"
    if not path.exists():
        return {"version": STATE_VERSION, "recipe": recipe.model_dump(), "data": data_digest, "history": []}
    afresh = "Give another --out to start a new run"
    try:
        state = read_checkpoint(path)
    except LeafscoutError as error:
        raise LeafscoutError(f"{path} is damaged, so the run cannot resume. {afresh}") from error
    foreign = LeafscoutError(f"{path} is from another version of Leafscout. {afresh}")
    if not isinstance(state, dict) or state.get("version") != STATE_VERSION:
        raise foreign
    if (model := state["recipe"]["model"]) != recipe.model:
        raise LeafscoutError(f"{out} holds a run with model {model}, not {recipe.model}. {afresh}")
    try:
        before = type(recipe).model_validate(state["recipe"])
    except ValidationError as error:
        raise foreign from error
    changed = [
        f"{key} {old}, not {getattr(recipe, key)}" for key, old in before if old != getattr(recipe, key)
    ]
    if changed:
        raise LeafscoutError(f"{out} holds a run with {'; '.join(changed)}. {afresh}")
    if state["data"] != data_digest:
        raise LeafscoutError(f"{out} holds a run on other photos, labels or backgrounds. {afresh}")
    return state


def best_epoch(history: Sequence[dict[str, float]]) -> dict[str, float] | None:
    """The fittest of the validated epochs, and the latest of equals."""
    return max(
        (row for row in history[::-1] if "fitness" in row), key=lambda row: row["fitness"], default=None
    )


def write_recipe(out: Path, recipe: BaseRecipe) -> None:
    write_atomically(out / "recipe.yaml", yaml.safe_dump(recipe.model_dump(), sort_keys=False).encode())


def write_history(out: Path, history: Sequence[Mapping[str, float]]) -> None:
    text = io.StringIO()
    table = csv.DictWriter(text, list(dict.fromkeys(key for row in history for key in row)))
    table.writeheader()
    table.writerows({key: f"{value:.5g}" for key, value in row.items()} for row in history)
    write_atomically(out / "results.csv", text.getvalue().encode())
