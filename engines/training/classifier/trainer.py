"""A neural classifier's run, from its start or from where it was stopped."""

import logging
import math
import random
import time
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from tqdm import tqdm

from calibration.classes import score_classes
from calibration.dataset import Dataset, Sample
from calibration.errors import LeafscoutError
from engines.models.classifier import Classifier
from engines.training import data, folder
from engines.training.base import Diverged, OnEpoch
from engines.training.classifier import schedule
from engines.training.classifier.augment import augment
from engines.training.classifier.photos import Photos
from engines.training.classifier.recipe import ClassifierRecipe
from engines.training.classifier.start import start_from
from engines.training.hardware import Hardware

log = logging.getLogger(__name__)

# On a GPU, saving can take longer than an epoch. A kill loses at most this, and the epoch in progress.
SAVE_EVERY_S = 20


def train(
    recipe: ClassifierRecipe, dataset: Dataset, hardware: Hardware, out: Path, on_epoch: OnEpoch | None
) -> dict[str, float]:
    splits = labelled_splits(dataset)
    state = folder.read_state(out, recipe, data.digest(dataset, ()))
    history = state["history"]
    if history:
        _publish(out, state)  # A kill may have come between the state and the files that are made from it.
    if schedule.finished(recipe, history):
        log.info("The run in %s has already finished", out)
        return folder.best_epoch(history) or {}

    trainer = Trainer(recipe, dataset.names, hardware, state)
    training, validation = (Photos(one, recipe.side, trainer.device, hardware.threads) for one in splits)
    folder.write_recipe(out, recipe)
    log.info(
        "%d examples of %d classes; %d to validate on", len(training), len(dataset.names), len(validation)
    )
    log.info("Training in %s on %s", out, hardware)
    saved_at = -math.inf
    while not schedule.finished(recipe, history):
        started = time.monotonic()
        figures = trainer.learn(training) | trainer.validate(validation)
        if not math.isfinite(figures["loss"] + figures["val_loss"]):
            raise Diverged(f"Training diverged in epoch {len(history) + 1}. Start again with a lower --lr")
        seconds = time.monotonic() - started
        row = {"epoch": len(history) + 1, "seconds": seconds, **figures, "fitness": figures["accuracy"]}
        history.append(row)
        listed = ", ".join(f"{name} {value:.3g}" for name, value in figures.items())
        log.info("Epoch %d/%d in %.1f s: %s", len(history), recipe.epochs, seconds, listed)
        if folder.best_epoch(history) is row:
            state["best"] = {**trainer.model.as_checkpoint(), "recipe": state["recipe"], "scores": row}
        if schedule.finished(recipe, history) or time.monotonic() - saved_at >= SAVE_EVERY_S:
            state.update(model=trainer.model.state_dict(), optimizer=trainer.optimizer.state_dict())
            folder.save(out / "state.pt", state)
            _publish(out, state)
            saved_at = time.monotonic()
        if on_epoch:
            on_epoch(row)
    if len(history) < recipe.epochs:
        log.info("Stopped early: the validation loss has not fallen for %d epochs", recipe.patience)
    return folder.best_epoch(history) or {}


def labelled_splits(dataset: Dataset) -> list[list[Sample]]:
    splits = [[sample.only(~sample.crowds) for sample in dataset.split(name)] for name in ("train", "val")]
    counts = dataset.count_objects(splits[0])
    if (counts > 0).sum() < 2:
        raise LeafscoutError(
            f"{dataset.root} has fewer than two classes in its train split, so there is nothing to tell "
            "apart. Add a folder for each class, healthy plants among them"
        )
    if not dataset.count_objects(splits[1]).any():
        raise LeafscoutError(f"{dataset.root} has no labelled photos in its val split")
    for name, count in zip(dataset.names, counts, strict=True):
        if not count:
            log.warning("%r has no examples in the train split, so the model will never name it", name)
    return splits


def _publish(out: Path, state: dict[str, Any]) -> None:
    folder.write_history(out, state["history"])
    folder.save(out / "weights" / "best.pt", state["best"])


def make_optimizer(recipe: ClassifierRecipe, model: torch.nn.Module) -> torch.optim.Optimizer:
    groups = [
        {"params": [one for one in model.parameters() if one.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [one for one in model.parameters() if one.ndim <= 1], "weight_decay": 0},
    ]
    if recipe.optimizer == "SGD":
        return torch.optim.SGD(groups, recipe.lr, recipe.momentum)
    return getattr(torch.optim, recipe.optimizer)(groups, recipe.lr, (recipe.momentum, 0.999))


class Trainer:
    """A network and its optimiser, as `state` left them."""

    def __init__(
        self, recipe: ClassifierRecipe, names: tuple[str, ...], hardware: Hardware, state: dict[str, Any]
    ) -> None:
        self.recipe, self.hardware, self.history = recipe, hardware, state["history"]
        self.device = torch.device("cpu" if hardware.device == "cpu" else f"cuda:{hardware.device}")
        torch.set_num_threads(hardware.threads)
        torch.manual_seed(recipe.seed)
        self.model = Classifier(recipe.model, names, recipe.side, recipe.dropout)
        parameters = sum(one.numel() for one in self.model.parameters())
        log.info("%s at %d px: %s parameters", recipe.model, recipe.side, f"{parameters:,}")
        self.model.to(self.device, memory_format=hardware.memory_format)
        self.optimizer = make_optimizer(recipe, self.model)
        if self.history:
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
            log.info("Resuming after epoch %d", len(self.history))
        else:
            start_from(self.model, recipe.weights)

    def learn(self, photos: Photos) -> dict[str, float]:
        """One epoch. Nothing in the loop reads a value back, which would make a GPU wait."""
        # Each epoch has its own seed, or every resume would replay the first epoch's batches.
        torch.manual_seed(random.Random(f"{self.recipe.seed} {len(self.history)}").getrandbits(32))
        size = min(self.recipe.batch, len(photos))
        rates = schedule.rates(self.recipe, self.history, len(photos) // size)
        # Only whole batches: a last one of an image or two would upset batch normalisation.
        batches = photos.batches(torch.randperm(len(photos))[: len(rates) * size], size)
        progress = tqdm(rates, desc=f"Epoch {len(self.history) + 1}", leave=False, disable=None)
        total = torch.zeros((), device=self.device)
        self.model.train()
        for rate, (images, labels) in zip(progress, batches, strict=True):
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            shown = augment(images, self.recipe).contiguous(memory_format=self.hardware.memory_format)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.hardware.bfloat16):
                logits = self.model(shown)
            smoothing = self.recipe.label_smoothing
            loss = functional.cross_entropy(logits.float(), labels, label_smoothing=smoothing)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            total += loss.detach()
        return {"lr": rates[-1], "loss": total.item() / len(rates)}

    @torch.no_grad()
    def validate(self, photos: Photos) -> dict[str, float]:
        self.model.eval()
        batches = photos.batches(torch.arange(len(photos)), self.recipe.batch)
        layout = self.hardware.memory_format
        logits = torch.cat([self.model(images.contiguous(memory_format=layout)) for images, _ in batches])
        scores = score_classes(photos.labels.cpu().numpy(), logits.softmax(1).cpu().numpy(), self.model.names)
        return {
            "val_loss": functional.cross_entropy(logits, photos.labels).item(),
            **{name: float(getattr(scores, name)) for name in ("accuracy", "precision", "recall", "f1")},
        }
