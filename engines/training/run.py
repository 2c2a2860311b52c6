"""One training run of any kind, from its start or from where it was stopped."""

import io
import logging
from contextlib import redirect_stdout
from pathlib import Path

from calibration.dataset import Dataset
from calibration.errors import LeafscoutError
from calibration.writer import refuse_inside
from engines.training import data, folder
from engines.training.base import BaseRecipe, OnEpoch
from engines.training.classifier import trainer as neural
from engines.training.classifier.recipe import ClassifierRecipe
from engines.training.hardware import Hardware
from engines.training.recipe import Recipe
from engines.training.texture.recipe import TextureRecipe
from engines.training.trainer import Trainer, publish

log = logging.getLogger(__name__)


def train(
    recipe: BaseRecipe,
    dataset: Dataset,
    backgrounds: Dataset | None,
    hardware: Hardware,
    out: Path,
    on_epoch: OnEpoch | None = None,
) -> dict[str, float]:
    """Leave `out/weights/best.pt`, and return that epoch's number and validation scores.

    `on_epoch` gets each epoch's row of the history, and may raise to end the run.
    """
    if backgrounds and recipe.task == "classify":
        raise LeafscoutError(
            "--backgrounds is for detectors. Give a classifier its healthy photos as a class"
        )
    out = out.resolve()
    for source in filter(None, (dataset, backgrounds)):
        refuse_inside(source, out)
    with folder.claim(out):
        if isinstance(recipe, ClassifierRecipe):
            return neural.train(recipe, dataset, hardware, out, on_epoch)
        if isinstance(recipe, TextureRecipe):
            return _train_texture(recipe, dataset, hardware, out, on_epoch)
        assert isinstance(recipe, Recipe)
        return _train_detector(recipe, dataset, backgrounds, hardware, out, on_epoch)


def _train_texture(
    recipe: TextureRecipe, dataset: Dataset, hardware: Hardware, out: Path, on_epoch: OnEpoch | None
) -> dict[str, float]:
    # Imported here, since scikit-learn takes a second to load.
    from engines.training.texture import trainer

    return trainer.train(recipe, dataset, hardware, out, on_epoch)


def _train_detector(
    recipe: Recipe,
    dataset: Dataset,
    backgrounds: Dataset | None,
    hardware: Hardware,
    out: Path,
    on_epoch: OnEpoch | None,
) -> dict[str, float]:
    healthy = data.by_content(backgrounds)
    state = folder.read_state(out, recipe, data.digest(dataset, healthy))
    if state["history"]:
        # A kill may have come between the state and the files that are made from it.
        publish(out, recipe, dataset.names, state)
    else:
        state["held_out"] = data.hold_out(healthy, recipe.hold_out)
    if len(state["history"]) < recipe.epochs:
        held_out = [healthy.pop(key) for key in state["held_out"]]
        data.stage(data.training_set(dataset, list(healthy.values()), recipe), held_out, out)
        folder.write_recipe(out, recipe)
        counts = len(dataset.split("train")), len(healthy), len(held_out), len(dataset.split("val"))
        log.info("%d photos and %d backgrounds (%d more held out); %d to validate on", *counts)
        log.info("Training in %s on %s", out, hardware)
        # Some of Ultralytics' progress bars ignore its own switch.
        with redirect_stdout(io.StringIO()):
            Trainer(recipe, dataset.names, hardware, out, state, on_epoch=on_epoch).train()
    else:
        log.info("The run in %s has already finished", out)
    return folder.best_epoch(state["history"]) or {}
