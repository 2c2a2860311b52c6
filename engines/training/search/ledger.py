"""An Optuna study as the one record of which trials are done, and who has the others.

A trial is created whole, with its settings, under the study's lock. Its worker holds a lock of its own until
the result is in, so a running trial whose lock is free was killed, and the next worker carries it on.
"""

import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from calibration.errors import LeafscoutError
from calibration.files import as_text, prepare_folder, write_atomically
from engines.training.base import BaseRecipe
from engines.training.search.database import Database, Locks

AFRESH = "Give another --out (and, with --storage, another --study) to start afresh"
MARKER = ".leafscout-study"


@dataclass(frozen=True)
class Proposal:
    """A trial to create. Only sampled settings have `distributions`."""

    attrs: dict[str, Any]
    distributions: dict[str, BaseDistribution] = field(default_factory=dict)


class Plan(Protocol):
    """Which trials to run. Any worker must reach the same answers from the same trials."""

    def propose(self, trials: Sequence[FrozenTrial]) -> Proposal | None:
        """None if all is done, or if what comes next depends on a running trial."""

    def covers(self, trial: FrozenTrial) -> bool: ...
    def recipe(self, trial: FrozenTrial) -> BaseRecipe: ...
    def folder(self, trial: FrozenTrial) -> str: ...
    def fitness(self, row: Mapping[str, float]) -> float: ...


class Ledger:
    def __init__(self, storage: optuna.storages.RDBStorage, locks: Locks, name: str) -> None:
        self._storage, self.locks, self.name = storage, locks, name
        self.study = optuna.create_study(
            storage=storage, study_name=name, direction="maximize", load_if_exists=True
        )
        self._id = storage.get_study_id_from_name(name)

    @property
    def trials(self) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False)

    @property
    def terms(self) -> dict[str, Any]:
        return self.study.user_attrs.get("terms", {})

    def alone_on_this_machine(self) -> AbstractContextManager[None]:
        """For timing, which a second worker doing the same would spoil."""
        return _held(self.locks, f"machine {socket.gethostname()}")

    def agree(self, terms: Mapping[str, Any]) -> None:
        """Record what the study's trials have in common, or refuse to join one that differs."""
        with _held(self.locks, f"study {self.name}"):
            before = self.terms
            if changed := [key for key in terms if before.get(key, terms[key]) != terms[key]]:
                told = "; ".join(dict.fromkeys(_difference(key, before[key], terms[key]) for key in changed))
                raise LeafscoutError(f"The study {self.name!r} was begun with {told}. {AFRESH}")
            self.study.set_user_attr("terms", {**before, **terms})

    def claim(self, plan: Plan) -> tuple[FrozenTrial | None, bool]:
        """A trial that is now ours, if there is one; and whether other workers have any of the plan's."""
        with _held(self.locks, f"study {self.name}"):
            running = [it for it in self.trials if it.state == TrialState.RUNNING and plan.covers(it)]
            for trial in running:
                if self._take(trial.number):
                    # Its worker may have finished it, and let go, since the list was read.
                    if not (trial := self.trial(trial.number)).state.is_finished():
                        return trial, True
                    self.release(trial)
            trials = self.trials
            if (proposal := plan.propose(trials)) is None:
                return None, any(it.state == TrialState.RUNNING and plan.covers(it) for it in trials)
            template = optuna.create_trial(
                state=TrialState.RUNNING,
                params={key: proposal.attrs["settings"][key] for key in proposal.distributions},
                distributions=proposal.distributions,
                user_attrs=proposal.attrs,
            )
            trial = self._storage.get_trial(self._storage.create_new_trial(self._id, template))
            return (trial if self._take(trial.number) else None), True

    def _take(self, number: int) -> bool:
        return self.locks.take(f"trials {self.name}", number, wait=False)

    def release(self, trial: FrozenTrial) -> None:
        self.locks.release(f"trials {self.name}", trial.number)

    def _trial_id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, number)

    def trial(self, number: int) -> FrozenTrial:
        return self._storage.get_trial(self._trial_id(number))

    def note(self, trial: FrozenTrial, **attrs: Any) -> None:
        self.locks.confirm()
        for key, value in attrs.items():
            self._storage.set_trial_user_attr(self._trial_id(trial.number), key, value)

    def report(self, trial: FrozenTrial, epoch: int, fitness: float) -> None:
        self.locks.confirm()
        self._storage.set_trial_intermediate_value(self._trial_id(trial.number), epoch, fitness)

    def finish(self, trial: FrozenTrial, state: TrialState, fitness: float | None, **attrs: Any) -> None:
        self.note(trial, **attrs)
        values = None if fitness is None else [fitness]
        self._storage.set_trial_state_values(self._trial_id(trial.number), state, values)


def _difference(key: str, before: Any, now: Any) -> str:
    if key in ("data", "photos"):
        return "other photos, labels or backgrounds"
    if isinstance(before, dict) and isinstance(now, dict):
        changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
        return (
            ", ".join(f"{name} {before.get(name)} (not {now.get(name)})" for name in changed) + f" in {key}"
        )
    return f"{key} {before} (not {now})"


@contextmanager
def _held(locks: Locks, group: str) -> Iterator[None]:
    locks.take(group, 0, wait=True)
    try:
        yield
    finally:
        locks.release(group, 0)


def _own(out: Path, name: str) -> None:
    """Every search numbers its trials from 0, so a second one would write over the first one's weights."""
    if not (out / MARKER).exists():
        write_atomically(out / MARKER, as_text(name).encode())
    elif (owner := (out / MARKER).read_text(encoding="utf-8")) != as_text(name):
        raise LeafscoutError(f"{out} holds the runs of the study {owner!r}, not {name!r}. Give another --out")


@contextmanager
def open_ledger(storage_url: str | None, out: Path, name: str) -> Iterator[Ledger]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    database = Database(storage_url, out)
    prepare_folder(out, "--out")
    with database.explained(), closing(database.locks()) as locks:
        # Optuna's first use of a database creates its tables, and two workers doing that would collide.
        with _held(locks, "tables"):
            _own(out, name)
            storage = optuna.storages.RDBStorage(database.url, {**database.options, "pool_pre_ping": True})
            ledger = Ledger(storage, locks, name)
        try:
            yield ledger
        finally:
            storage.remove_session()
            storage.engine.dispose()
