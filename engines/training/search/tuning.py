"""A search's trials, in order: the recipe itself, one factor at a time, then random or TPE samples."""

import random
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.exceptions import ExperimentalWarning
from optuna.trial import FrozenTrial, TrialState

from calibration.errors import LeafscoutError
from engines.training.base import BaseRecipe
from engines.training.search.ledger import Proposal
from engines.training.search.settings import changed, essence

BASELINE = "recipe"
SAMPLED = ("random", "tpe")
# Draws that may all be repeats before a space counts as used up, and how many of them TPE makes.
MAX_DRAWS, TPE_DRAWS = 400, 10
STARTUP_TRIALS = 5


def paper_fitness(row: Mapping[str, float]) -> float:
    """A classifier has no boxes, so its accuracy takes the place of mAP50."""
    return 0.45 * row["precision"] + 0.45 * row["recall"] + 0.1 * row.get("map50", row.get("accuracy", 0))


def best_of(trials: Sequence[FrozenTrial]) -> FrozenTrial | None:
    """The earliest of equals, so that a setting has to earn its change."""
    done = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    return max(done, key=lambda trial: trial.value or 0, default=None)


def _in_stages(trials: Sequence[FrozenTrial], stages: Sequence[str]) -> list[FrozenTrial]:
    return [trial for trial in trials if trial.user_attrs["stage"] in stages]


@dataclass(frozen=True)
class Tuning:
    base: BaseRecipe
    factors: dict[str, list[Any]]
    space: dict[str, BaseDistribution]
    sampler: str
    samples: int

    def covers(self, trial: FrozenTrial) -> bool:
        return True

    def recipe(self, trial: FrozenTrial) -> BaseRecipe:
        return changed(self.base, trial.user_attrs["settings"])

    def folder(self, trial: FrozenTrial) -> str:
        return f"trial-{trial.number}"

    def fitness(self, row: Mapping[str, float]) -> float:
        return paper_fitness(row)

    def pruner(self) -> optuna.pruners.BasePruner | None:
        if self.sampler != "tpe":
            return None
        # A slow starter gets the first quarter of its epochs to catch up.
        return optuna.pruners.MedianPruner(STARTUP_TRIALS, getattr(self.base, "epochs", 0) // 4)

    def propose(self, trials: Sequence[FrozenTrial]) -> Proposal | None:
        if not trials:
            return Proposal({"stage": BASELINE, "settings": {}})
        tried = [essence(self.recipe(trial)) for trial in trials]
        stages = [BASELINE]
        kept: dict[str, Any] = {}
        for key, levels in self.factors.items():
            for level in levels:
                if self._is_new(settings := {**kept, key: level}, tried):
                    return Proposal({"stage": key, "settings": settings})
            stages.append(key)
            so_far = _in_stages(trials, stages)
            if not all(trial.state.is_finished() for trial in so_far):
                return None
            kept = best.user_attrs["settings"] if (best := best_of(so_far)) else kept
        sampled = _in_stages(trials, [self.sampler])
        if not self.space or len(sampled) >= self.samples:
            return None
        for draw in range(MAX_DRAWS):
            if self._is_new(settings := {**kept, **self._draw(sampled, draw)}, tried):
                return Proposal({"stage": self.sampler, "settings": settings}, self.space)
        return None

    def _is_new(self, settings: Mapping[str, Any], tried: Sequence[Mapping[str, Any]]) -> bool:
        try:
            return essence(changed(self.base, settings)) not in tried
        except LeafscoutError:  # Each value fits alone, but they do not go together.
            return False

    def _draw(self, sampled: Sequence[FrozenTrial], draw: int) -> dict[str, Any]:
        """From a study in memory, seeded by the trial's place: no worker has a state of its own to lose."""
        seed = random.Random(f"{self.base.seed} {len(sampled)} {draw}").getrandbits(32)
        if self.sampler == "tpe" and draw < TPE_DRAWS:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ExperimentalWarning)
                tpe = optuna.samplers.TPESampler(
                    n_startup_trials=STARTUP_TRIALS, seed=seed, constant_liar=True
                )
            study = optuna.create_study(sampler=tpe, direction="maximize")
            study.add_trials(map(_as_lesson, sampled))
        else:
            study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        return {key: _rounded(value, self.space[key]) for key, value in study.ask(self.space).params.items()}


def _as_lesson(trial: FrozenTrial) -> FrozenTrial:
    """TPE passes over failed trials, and would go on sampling where they diverge."""
    if trial.state != TrialState.FAIL:
        return trial
    return optuna.create_trial(value=0.0, params=trial.params, distributions=trial.distributions)


def _rounded(value: Any, distribution: BaseDistribution) -> Any:
    if not isinstance(distribution, FloatDistribution):
        return value
    return min(max(float(f"{value:.4g}"), distribution.low), distribution.high)
