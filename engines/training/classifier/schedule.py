"""The learning rate, and when to stop. Both follow from the history, so a resumed run needs no more."""

import math
from collections.abc import Iterator, Mapping, Sequence

from engines.training.classifier.recipe import ClassifierRecipe

History = Sequence[Mapping[str, float]]
PLATEAU_EPOCHS = 3


def _flat_runs(history: History) -> Iterator[int]:
    """After each epoch, how many have passed since the lowest validation loss."""
    lowest, flat = math.inf, 0
    for row in history:
        flat = 0 if row["val_loss"] < lowest else flat + 1
        lowest = min(lowest, row["val_loss"])
        yield flat


def rates(recipe: ClassifierRecipe, history: History, steps: int) -> list[float]:
    """The rate for each step of the next epoch."""
    times = [len(history) + (step + 0.5) / steps for step in range(steps)]
    shares = [min(1, time / recipe.warmup_epochs) if recipe.warmup_epochs else 1 for time in times]
    if recipe.schedule == "cosine":
        falls = [(1 + math.cos(math.pi * time / recipe.epochs)) / 2 for time in times]
    elif recipe.schedule == "plateau":
        falls = [0.5 ** sum(flat > 0 and flat % PLATEAU_EPOCHS == 0 for flat in _flat_runs(history))] * steps
    else:
        falls = [1] * steps
    return [recipe.lr * share * fall for share, fall in zip(shares, falls, strict=True)]


def finished(recipe: ClassifierRecipe, history: History) -> bool:
    return len(history) >= recipe.epochs or 0 < recipe.patience <= max(_flat_runs(history), default=0)
