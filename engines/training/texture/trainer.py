"""A texture model's run. It takes seconds, so one that was stopped starts again."""

import copy
import json
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import StratifiedKFold
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from calibration.classes import score_classes
from calibration.dataset import Dataset, Sample
from calibration.files import write_atomically
from engines.models.texture import save_texture
from engines.runtime.evaluate import crop_classes, crops
from engines.runtime.texture import STATISTICS, features
from engines.training import data, folder
from engines.training.base import OnEpoch
from engines.training.classifier.trainer import labelled_splits
from engines.training.hardware import Hardware
from engines.training.texture.fitting import Reduction, baselines, deployable, epochs
from engines.training.texture.recipe import TextureRecipe

log = logging.getLogger(__name__)

Table = tuple[np.ndarray, np.ndarray]
"""A row for each example, and the class ids."""
Figures = dict[str, float]
_FIGURES = ("accuracy", "precision", "recall", "f1")


def train(
    recipe: TextureRecipe, dataset: Dataset, hardware: Hardware, out: Path, on_epoch: OnEpoch | None = None
) -> dict[str, float]:
    splits = dict(zip(("train", "val"), labelled_splits(dataset), strict=True))
    if recipe.score_test:
        splits["test"] = dataset.split("test")
    state = folder.read_state(out, recipe, data.digest(dataset, ()))
    weights = out / "weights" / "best.pt"
    if state["history"] and weights.exists():
        log.info("The run in %s has already finished", out)
        return folder.best_epoch(state["history"]) or {}

    log.info("Training in %s on the CPU", out)
    tables = {name: _measure(samples, name, hardware.threads) for name, samples in splits.items()}
    # The matrices are so small that more threads only wait for each other.
    with threadpool_limits(1):
        reduction = Reduction.fit(*tables["train"], recipe)
        inputs = {name: (reduction(rows), ids) for name, (rows, ids) in tables.items()}
        network, history = _learn(recipe, inputs["train"], inputs["val"], dataset.names, on_epoch)
        best = folder.best_epoch(history) or {}
        models = {"network": network, **baselines(*inputs.pop("train"), recipe.seed)}
        report: dict[str, Any] = {"statistics": _ranking(reduction, recipe)}
        report |= {name: _score(models, table, dataset.names) for name, table in inputs.items()}
        report["folds"] = _cross_validate(recipe, tables, dataset.names, int(best["epoch"]))
    _tell(report)
    save_texture(weights, deployable(network, reduction, dataset.names))
    write_atomically(out / "texture.json", json.dumps(report, indent=1).encode())
    folder.write_recipe(out, recipe)
    folder.write_history(out, history)
    folder.save(out / "state.pt", state | {"history": history})
    return best


def _measure(samples: Sequence[Sample], split: str, threads: int) -> Table:
    ids = crop_classes(samples)
    pool = ThreadPoolExecutor(threads)
    try:
        photos = pool.map(lambda sample: [features(crop) for crop in crops(sample)], samples)
        progress = tqdm(photos, f"Measuring {split}", len(samples), leave=False, disable=None)
        return np.array([row for rows in progress for row in rows], np.float64), ids
    finally:
        pool.shutdown(cancel_futures=True)


def _figures(ids: np.ndarray, probabilities: np.ndarray, names: Sequence[str]) -> Figures:
    scores = score_classes(ids, probabilities, names)
    return {name: float(getattr(scores, name)) for name in _FIGURES}


def _learn(
    recipe: TextureRecipe, training: Table, validation: Table, names: Sequence[str], on_epoch: OnEpoch | None
) -> tuple[MLPClassifier, list[Figures]]:
    """The network as its most accurate epoch left it, and every epoch's figures."""
    (inputs, ids), history, started = validation, [], time.monotonic()
    best, best_accuracy, lowest_loss, lowest_at = None, -1.0, np.inf, 0
    for epoch, network in enumerate(epochs(*training, len(names), recipe), 1):
        probabilities = network.predict_proba(inputs)
        loss = float(-np.log(probabilities[np.arange(len(ids)), ids].clip(1e-12)).mean())
        row = {"epoch": epoch, "seconds": time.monotonic() - started, "lr": recipe.lr}
        row |= {"loss": float(network.loss_), "val_loss": loss, **_figures(ids, probabilities, names)}
        history.append(row | {"fitness": row["accuracy"]})
        if row["accuracy"] >= best_accuracy:
            best, best_accuracy = copy.deepcopy(network), row["accuracy"]
        if loss < lowest_loss:
            lowest_loss, lowest_at = loss, epoch
        if on_epoch:
            on_epoch(history[-1])
        if recipe.patience and epoch - lowest_at >= recipe.patience:
            log.info("Stopped early: the validation loss has not fallen for %d epochs", recipe.patience)
            break
        started = time.monotonic()
    return best, history


def _score(models: dict[str, Any], table: Table, names: Sequence[str]) -> dict[str, Figures]:
    inputs, ids = table
    return {name: _figures(ids, np.eye(len(names))[it.predict(inputs)], names) for name, it in models.items()}


def _cross_validate(
    recipe: TextureRecipe, tables: dict[str, Table], names: Sequence[str], length: int
) -> dict[str, list[Figures]]:
    """Each model's figures on each fold. All is fitted afresh there, the network for `length` epochs."""
    rows, ids = (np.concatenate(parts) for parts in zip(tables["train"], tables["val"], strict=True))
    if recipe.folds < 2:
        return {}
    if np.unique(ids, return_counts=True)[1].min() < recipe.folds:
        log.warning("A class has fewer than %d examples, so there is no cross-validation", recipe.folds)
        return {}
    results = defaultdict(list)
    folds = StratifiedKFold(recipe.folds, shuffle=True, random_state=recipe.seed).split(rows, ids)
    for seen, unseen in tqdm(folds, "Cross-validating", recipe.folds, leave=False, disable=None):
        reduction = Reduction.fit(rows[seen], ids[seen], recipe)
        training = reduction(rows[seen]), ids[seen]
        *_, network = islice(epochs(*training, len(names), recipe), length)
        models = {"network": network, **baselines(*training, recipe.seed)}
        for name, figures in _score(models, (reduction(rows[unseen]), ids[unseen]), names).items():
            results[name].append(figures)
    return dict(results)


def _ranking(reduction: Reduction, recipe: TextureRecipe) -> list[dict[str, Any]]:
    return [
        {
            "name": STATISTICS[index],
            "chi_square": float(reduction.chi_square[index]),
            "fisher": float(reduction.fisher[index]),
            "kept": place < recipe.keep,
        }
        for place, index in enumerate(reduction.ranking)
    ]


def _tell(report: dict[str, Any]) -> None:
    ranked = (row["name"] + ("" if row["kept"] else " (left out)") for row in report["statistics"])
    log.info("Statistics, the best first: %s", ", ".join(ranked))
    for name in report["val"]:
        parts = [
            f"{report[split][name]['accuracy']:.3f} on {split}"
            for split in ("val", "test")
            if split in report
        ]
        if folds := [figures["accuracy"] for figures in report["folds"].get(name, ())]:
            parts.append(f"{np.mean(folds):.3f} +- {np.std(folds, ddof=1):.3f} over {len(folds)} folds")
        log.info("Accuracy of the %s: %s", name, ", ".join(parts))
