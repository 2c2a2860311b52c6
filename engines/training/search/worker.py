"""Claim a trial, train it and record it, until the plan is done."""

import fcntl
import gc
import logging
import os
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import optuna
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial, TrialState

from calibration.dataset import Dataset
from calibration.errors import LeafscoutError
from engines.training import data
from engines.training.base import BaseRecipe, Diverged
from engines.training.search.ledger import Ledger, Plan
from engines.training.search.settings import describe

log = logging.getLogger(__name__)

POLL_S = 1.0
# A trial that the kernel kills for its memory every time would otherwise block the study for ever.
MAX_KILLS = 3
# About the most epochs of a trial to record. The texture network's take less time than a commit does.
REPORTS = 100

Row = Mapping[str, float]
Train = Callable[[BaseRecipe, Path, Callable[[Row], None]], Row]


class OutOfMemory(LeafscoutError):
    pass


@dataclass(frozen=True)
class Training:
    """`leafscout train`, with all but the recipe and the folder settled."""

    dataset: Dataset
    backgrounds: Dataset | None
    device: str | None
    threads: int | None

    def digest(self) -> str:
        return data.digest(self.dataset, data.by_content(self.backgrounds))

    def __call__(self, recipe: BaseRecipe, out: Path, on_epoch: Callable[[Row], None]) -> Row:
        # Only now, so that a machine that only measures never loads torch.
        import torch

        from engines.training.folder import MARKER
        from engines.training.hardware import choose_hardware
        from engines.training.run import train

        hardware = choose_hardware(self.device, self.threads, getattr(recipe, "bfloat16", False))
        if (out / MARKER).exists():
            # A killed worker's data loaders outlive it by some seconds, and hold its folder until then.
            with (out / MARKER).open("a") as marker:
                fcntl.flock(marker, fcntl.LOCK_EX)
        gc.collect()
        torch.cuda.empty_cache()
        try:
            return train(recipe, self.dataset, self.backgrounds, hardware, out, on_epoch)
        except (torch.OutOfMemoryError, MemoryError):
            raise OutOfMemory(f"It ran out of memory on {hardware}") from None


@dataclass(frozen=True)
class Worker:
    ledger: Ledger
    plan: Plan
    train: Train
    out: Path
    pruner: BasePruner | None = None
    tidy: bool = False
    """Delete what only resuming needs, once a trial is recorded."""

    def work(self) -> None:
        waiting = False
        while True:
            trial, busy = self.ledger.claim(self.plan)
            if trial is not None:
                waiting = False
                try:
                    self._run(trial)
                finally:
                    self.ledger.release(trial)
            elif not busy:
                return
            else:
                if not waiting:
                    log.info("Waiting for other workers' trials")
                waiting = True
                time.sleep(POLL_S)

    def _run(self, trial: FrozenTrial) -> None:
        name = self.plan.folder(trial)
        kills = trial.user_attrs.get("kills", 0)
        if kills >= MAX_KILLS:
            self._fail(trial, f"It was killed {kills} times with no epoch finished, perhaps for its memory")
            return
        again = " again" if "worker" in trial.user_attrs else ""
        log.info("Starting %s%s: %s", name, again, describe(trial.user_attrs["settings"]))
        # Counted in advance, since a kill leaves no time for it.
        self.ledger.note(trial, kills=kills + 1, worker=f"{socket.gethostname()}:{os.getpid()}")
        recipe, state = self.plan.recipe(trial), TrialState.COMPLETE
        rows: list[Row] = []

        def on_epoch(row: Row) -> None:
            if not rows:
                self.ledger.note(trial, kills=0)
            rows.append(row)
            self._report(trial, row, getattr(recipe, "epochs", 1))

        try:
            best = self.train(recipe, self.out / name, on_epoch)
        except optuna.TrialPruned:
            best, state = rows[-1], TrialState.PRUNED
        except (Diverged, OutOfMemory) as error:
            self._fail(trial, str(error).partition(". ")[0])
            return
        except (LeafscoutError, OSError, KeyboardInterrupt):
            # No fault of the trial's settings: it stays open, for the next worker.
            self.ledger.note(trial, kills=0)
            raise
        fitness = self.plan.fitness(best)
        self.ledger.finish(trial, state, fitness, row={key: float(value) for key, value in best.items()})
        log.info(
            "%s %s, with fitness %.4f",
            name,
            "finished" if state == TrialState.COMPLETE else "was pruned",
            fitness,
        )
        self._tidy(trial)

    def _report(self, trial: FrozenTrial, row: Row, epochs: int) -> None:
        epoch = int(row["epoch"])
        if "fitness" not in row or epoch % max(epochs // REPORTS, 1):
            return
        self.ledger.report(trial, epoch, self.plan.fitness(row))
        study, reported = self.ledger.study, self.ledger.trial(trial.number)
        if self.pruner and epoch < epochs and self.pruner.prune(study, reported):
            raise optuna.TrialPruned

    def _fail(self, trial: FrozenTrial, cause: str) -> None:
        log.warning("%s failed. %s", self.plan.folder(trial), cause)
        self.ledger.finish(trial, TrialState.FAIL, None, cause=cause)
        self._tidy(trial)

    def _tidy(self, trial: FrozenTrial) -> None:
        if self.tidy:
            for file in ("state.pt", "weights/last.pt"):
                (self.out / self.plan.folder(trial) / file).unlink(missing_ok=True)
