"""Scoring predictions against labels: COCO's mAP, and precision and recall at the deployed thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from calibration.boxes import areas, intersections, iou
from calibration.dataset import Sample

IOUS = np.linspace(0.5, 0.95, 10)
SMALL_SIDE = 32 / 640  # COCO's "small", for a photo scaled to 640 x 640.
_RECALLS = np.linspace(0, 1, 101)
_CUTS = np.arange(1, 100) / 100


@dataclass(frozen=True, eq=False)
class Prediction:
    """What a model found in one photo. Boxes are shares 0..1 of the upright image."""

    xyxy: np.ndarray
    scores: np.ndarray
    class_ids: np.ndarray


@dataclass(frozen=True, eq=False)
class ClassScores:
    name: str
    objects: int
    precision: float
    recall: float
    f1: float
    ap50: float
    ap50_95: float
    threshold: float
    best_threshold: float  # The peak of the smoothed F1 curve; `threshold` if nothing was ever found.
    found: np.ndarray  # For each object, in dataset order: whether it was found at the threshold.
    pr_curve: np.ndarray  # Precision at recalls 0, 0.01 ... 1, at IoU 0.5.

    @property
    def headline(self) -> float:
        return self.ap50_95

    def as_dict(self) -> dict[str, Any]:
        return {"name": self.name, "objects": self.objects} | rounded(
            self, "precision", "recall", "f1", "ap50", "ap50_95", "threshold", "best_threshold"
        )


@dataclass(frozen=True, eq=False)
class Scores:
    """Means are over the classes that have objects."""

    HEADLINE = "mAP50-95"

    images: int
    precision: float
    recall: float
    f1: float
    map50: float
    map50_95: float
    classes: list[ClassScores]
    confusion: np.ndarray  # Rows are true and columns predicted; the last of each is the background.
    small_objects: int
    small_recall: float | None
    backgrounds: int  # Photos with no objects,
    false_alarms: int  # and how many of them got a box at the thresholds.

    @property
    def fitness(self) -> float:
        return 0.45 * self.precision + 0.45 * self.recall + 0.1 * self.map50

    @property
    def headline(self) -> float:
        return self.map50_95

    def summary(self) -> str:
        return f"mAP50 {self.map50:.3f}, mAP50-95 {self.map50_95:.3f}"

    def as_dict(self) -> dict[str, Any]:
        return {
            **rounded(self, "images", "precision", "recall", "f1", "map50", "map50_95", "fitness"),
            **rounded(self, "small_objects", "small_recall", "backgrounds", "false_alarms"),
            "classes": [scores.as_dict() for scores in self.classes],
            "confusion": self.confusion.tolist(),
        }


class _Matches(NamedTuple):
    scores: np.ndarray
    predicted_ids: np.ndarray
    outcomes: np.ndarray  # (predictions, IOUS): 1 is right, 0 wrong, and -1 lies in a crowd, so is neither.
    object_ids: np.ndarray
    object_areas: np.ndarray
    found_with: np.ndarray  # The score of the prediction that matched each object at IoU 0.5, or -inf.


def score(
    samples: Sequence[Sample],
    predictions: Sequence[Prediction],
    names: Sequence[str],
    thresholds: Sequence[float],
    small_side: float = SMALL_SIDE,
) -> Scores:
    """Score one prediction for each sample. For mAP, predict down to a score of about 0.001.

    An object is small if its area is under that of a square with a side of `small_side` of the photo's.
    """
    if not samples or len(thresholds) != len(names):
        raise ValueError("scoring needs at least one sample, and one threshold for each class")
    # In float32, as models give them, so that a score equal to its threshold passes.
    cuts = np.asarray(thresholds, np.float32)
    confusion = np.zeros((len(names) + 1,) * 2, int)
    each = []
    backgrounds = false_alarms = 0
    for sample, prediction in zip(samples, predictions, strict=True):
        matches = _match(sample, prediction, cuts, confusion)
        each.append(matches)
        if not len(sample.class_ids):
            backgrounds += 1
            false_alarms += bool((matches.scores >= cuts[matches.predicted_ids]).any())
    matches = _Matches(*map(np.concatenate, zip(*each, strict=True)))
    classes = [_score_class(matches, index, name, thresholds[index]) for index, name in enumerate(names)]
    small = (matches.found_with >= cuts[matches.object_ids])[matches.object_areas < small_side**2]

    def mean(figure: str) -> float:
        return float(np.mean([getattr(scores, figure) for scores in classes if scores.objects] or [0]))

    return Scores(
        images=len(samples),
        precision=mean("precision"),
        recall=mean("recall"),
        f1=mean("f1"),
        map50=mean("ap50"),
        map50_95=mean("ap50_95"),
        classes=classes,
        confusion=confusion,
        small_objects=len(small),
        small_recall=float(small.mean()) if len(small) else None,
        backgrounds=backgrounds,
        false_alarms=false_alarms,
    )


def _match(sample: Sample, prediction: Prediction, cuts: np.ndarray, confusion: np.ndarray) -> _Matches:
    """Match one photo as COCO does, and add it to the confusion matrix."""
    scores = np.asarray(prediction.scores, np.float32)
    order = np.argsort(-scores, kind="stable")
    scores, ids = scores[order], np.asarray(prediction.class_ids, int)[order]
    xyxy = np.asarray(prediction.xyxy, float).reshape(-1, 4)[order]
    crowds = sample.crowds
    true_xyxy, true_ids = sample.xyxy[~crowds].astype(float), sample.class_ids[~crowds].astype(int)

    overlaps = iou(xyxy, true_xyxy)
    taken_by = _assign(overlaps * (ids[:, None] == true_ids), IOUS)
    outcomes = np.zeros((len(ids), len(IOUS)), np.int8)
    if crowds.any():
        inside = intersections(xyxy, sample.xyxy[crowds]) / np.maximum(areas(xyxy), 1e-12)[:, None]
        outcomes[(inside * (ids[:, None] == sample.class_ids[crowds])).max(1)[:, None] >= IOUS] = -1
    levels, objects = np.nonzero(taken_by >= 0)
    outcomes[taken_by[levels, objects], levels] = 1
    found_with = np.append(scores, -np.inf)[taken_by[0]]

    # Right classes are matched first, so that the diagonal agrees with the recalls.
    found = found_with >= cuts[true_ids]
    wrong = (scores >= cuts[ids]) & (outcomes[:, 0] == 0)
    mistaken_for = _assign(overlaps[wrong][:, ~found], IOUS[:1])[0]
    np.add.at(confusion, (true_ids[found], true_ids[found]), 1)
    np.add.at(confusion, (true_ids[~found], np.append(ids[wrong], -1)[mistaken_for]), 1)
    np.add.at(confusion[-1], np.delete(ids[wrong], mistaken_for[mistaken_for >= 0]), 1)
    return _Matches(scores, ids, outcomes, true_ids, areas(true_xyxy), found_with)


def _assign(overlaps: np.ndarray, ious: np.ndarray) -> np.ndarray:
    """For each IoU and object, the prediction that takes it, or -1. Earlier predictions choose first."""
    taken_by = np.full((len(ious), overlaps.shape[1]), -1)
    levels = np.arange(len(ious))
    for index in np.flatnonzero((overlaps >= ious[0]).any(1)):
        free = np.where(taken_by < 0, overlaps[index], 0)
        best = free.shape[1] - 1 - free[:, ::-1].argmax(1)  # COCO gives a tie to the last object.
        close = free[levels, best] >= ious
        taken_by[levels[close], best[close]] = index
    return taken_by


def _score_class(matches: _Matches, class_id: int, name: str, threshold: float) -> ClassScores:
    mine = np.flatnonzero(matches.predicted_ids == class_id)
    mine = mine[np.argsort(-matches.scores[mine], kind="stable")]
    scores, outcomes = matches.scores[mine], matches.outcomes[mine]
    found = matches.found_with[matches.object_ids == class_id] >= np.float32(threshold)
    curves = np.array([_pr_curve(column[column >= 0], len(found)) for column in outcomes.T])

    right, counted = scores[outcomes[:, 0] == 1], scores[outcomes[:, 0] >= 0]
    hits, boxes = int(found.sum()), int((counted >= np.float32(threshold)).sum())
    return ClassScores(
        name=name,
        objects=len(found),
        precision=hits / max(boxes, 1),
        recall=hits / max(len(found), 1),
        f1=2 * hits / max(boxes + len(found), 1),
        ap50=float(curves[0].mean()),
        ap50_95=float(curves.mean()),
        threshold=float(threshold),
        best_threshold=best_threshold(right, counted, len(found)) or float(threshold),
        found=found,
        pr_curve=curves[0],
    )


def _pr_curve(right: np.ndarray, objects: int) -> np.ndarray:
    hits = np.cumsum(right, dtype=int)
    precision = np.append(hits / np.arange(1, len(hits) + 1), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return envelope[np.searchsorted(hits / max(objects, 1), _RECALLS)]


def best_threshold(right: np.ndarray, counted: np.ndarray, objects: int) -> float | None:
    """Where F1 peaks, from the scores of the right predictions and of all, each falling."""
    hits, boxes = (np.searchsorted(-scores, -_CUTS, side="right") for scores in (right, counted))
    if not hits.any():
        return None
    # The raw peak follows the luck of a few objects.
    f1 = np.convolve(np.pad(2 * hits / (boxes + objects), 5, "edge"), np.full(11, 1 / 11), "valid")
    peak = np.flatnonzero((f1 >= f1[hits > 0].max() - 1e-9) & (hits > 0))
    return float(_CUTS[peak[len(peak) // 2]])


def rounded(scores: object, *figures: str) -> dict[str, Any]:
    values = {figure: getattr(scores, figure) for figure in figures}
    return {figure: None if value is None else round(value, 4) for figure, value in values.items()}
