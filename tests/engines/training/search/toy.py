"""A search whose training is arithmetic. Run as a module, it is a worker that the tests can hold and kill."""

import math
import os
import sys
import time
from pathlib import Path

from engines.training.base import Diverged
from engines.training.recipe import find_recipe, load_recipe
from engines.training.search import space
from engines.training.search.ledger import open_ledger
from engines.training.search.tuning import Tuning
from engines.training.search.worker import Worker

RECIPE = load_recipe(find_recipe("tomato-lddta"), {"epochs": 4, "batch": 32, "lr": 0.01})


def train(recipe, out, on_epoch):
    """Best at a rate of 0.001 and a batch of 24."""
    if recipe.lr > 0.5:
        raise Diverged("Training diverged in epoch 1. Start again")
    quality = 1 / (1 + abs(math.log10(recipe.lr) + 3) + abs(recipe.batch - 24) / 100)
    for epoch in range(1, recipe.epochs + 1):
        figures = dict.fromkeys(
            ("precision", "recall", "accuracy", "fitness"), quality * epoch / recipe.epochs
        )
        on_epoch(row := {"epoch": epoch, **figures})
    return row


def plan(factors=None, ranges=None, sampler="random", samples=4):
    levels = space.factors(RECIPE, factors, set()) if factors else {}
    return Tuning(RECIPE, levels, space.space(RECIPE, ranges, set()) if ranges else {}, sampler, samples)


def search(out, plan, url=None, train=train):
    with open_ledger(url, out, "toy") as ledger:
        Worker(ledger, plan, train, out, plan.pruner()).work()
        return ledger.trials


PLAN = plan({"batch": "8,24,64", "lr": "0.001,0.1"}, {"lr": "1e-4..1e-2:log"}, samples=12)


def _train_when_let(recipe, out, on_epoch):
    with (out.parent / "started").open("a") as started:
        started.write(f"{out.name} {os.getpid()}\n")
    while (out.parent / f"hold-{out.name}").exists():
        time.sleep(0.02)
    return train(recipe, out, on_epoch)


if __name__ == "__main__":
    search(Path(sys.argv[1]), PLAN, sys.argv[2] or None, _train_when_let)
