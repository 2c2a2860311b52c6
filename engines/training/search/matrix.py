"""A comparison's trials: each entry (a recipe with some settings) trained once for each seed."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path

from optuna.trial import FrozenTrial, TrialState

from calibration.errors import LeafscoutError
from calibration.files import as_text
from engines.training.base import BaseRecipe
from engines.training.recipe import KINDS, MODELS, find_recipe, load_recipe
from engines.training.search.ledger import Proposal
from engines.training.search.settings import changed, essence, has_effect, show

log = logging.getLogger(__name__)

MAX_ENTRIES = 500


@dataclass(frozen=True)
class Entry:
    name: str
    recipe: BaseRecipe

    @property
    def folder(self) -> str:
        return re.sub(r"[^\w.+=-]+", "_", self.name)

    def cell(self, seed: int) -> str:
        return f"{self.folder}/seed-{seed}"


def _variant(path: Path, settings: Mapping[str, str], varied: Sequence[str]) -> Entry:
    model = settings.get("model") or load_recipe(path).model
    keys = KINDS[MODELS[model]].model_fields if model in MODELS else settings
    recipe = load_recipe(path, {key: value for key, value in settings.items() if key in keys})
    shown = [f"{key}={show(essence(recipe)[key])}" for key in varied if has_effect(recipe, key)]
    return Entry(" ".join([as_text(path.stem), *shown]), recipe)


def entries(names: Sequence[str], fixed: Mapping[str, str], axes: Mapping[str, Sequence[str]]) -> list[Entry]:
    """Every recipe with every combination. A key that has no effect on a recipe does not multiply it."""
    if "seed" in {*fixed, *axes}:
        raise LeafscoutError("Give the seeds with --seeds")
    if both := sorted({*fixed} & {*axes}):
        raise LeafscoutError(f"{both[0]} is both set and varied. Keep one")
    if empty := [key for key, values in axes.items() if not values]:
        raise LeafscoutError(f"{empty[0]} is varied over no values. Give a list such as A,B,C")
    if (count := len(names) * prod(map(len, axes.values()))) > MAX_ENTRIES:
        raise LeafscoutError(f"That makes {count} entries, and the limit is {MAX_ENTRIES}. Vary less")
    found: dict[str, Entry] = {}
    for name, values in product(names, product(*axes.values())):
        entry = _variant(find_recipe(name), {**fixed, **dict(zip(axes, values, strict=True))}, list(axes))
        first = found.setdefault(entry.folder, entry).recipe
        if any(has_effect(first, key) and value != getattr(entry.recipe, key, None) for key, value in first):
            raise LeafscoutError(f"Two different entries would be called {entry.name!r}. Rename one's file")
    recipes = [entry.recipe for entry in found.values()]
    if len({recipe.task for recipe in recipes}) > 1:
        raise LeafscoutError(
            "Detectors and classifiers have no score in common. Compare each kind on its own"
        )
    for key in (*fixed, *axes):
        if idle := sorted({recipe.model for recipe in recipes if not has_effect(recipe, key)}):
            log.warning("%s has no effect on %s, so it is skipped there", key, ", ".join(idle))
    return list(found.values())


class Matrix:
    """Cells are known by name, so a later command may add entries or seeds, or ask for only some."""

    def __init__(self, entries: Sequence[Entry], seeds: Sequence[int], before: Sequence[FrozenTrial]) -> None:
        self.entries, self.seeds = entries, seeds
        # Seed by seed, so that a comparison which is cut short has something of every entry.
        self._cells = {entry.cell(seed): (entry, seed) for seed in seeds for entry in entries}
        # These get another try: the memory that one lacked may be free now.
        self._old_failures = {trial.number for trial in before if trial.state == TrialState.FAIL}

    def terms(self) -> dict[str, object]:
        return {f"the entry {it.folder}": essence(changed(it.recipe, {"seed": 0})) for it in self.entries}

    def covers(self, trial: FrozenTrial) -> bool:
        return self.folder(trial) in self._cells

    def recipe(self, trial: FrozenTrial) -> BaseRecipe:
        entry, seed = self._cells[self.folder(trial)]
        return changed(entry.recipe, {"seed": seed})

    def folder(self, trial: FrozenTrial) -> str:
        return trial.user_attrs["cell"]

    def fitness(self, row: Mapping[str, float]) -> float:
        return row["fitness"]

    def propose(self, trials: Sequence[FrozenTrial]) -> Proposal | None:
        taken = {self.folder(trial) for trial in trials if trial.number not in self._old_failures}
        for cell, (entry, seed) in self._cells.items():
            if cell not in taken:
                return Proposal({"cell": cell, "settings": {"model": entry.recipe.model, "seed": seed}})
        return None

    def latest(self, trials: Sequence[FrozenTrial]) -> dict[str, FrozenTrial]:
        return {self.folder(trial): trial for trial in trials if self.covers(trial)}
