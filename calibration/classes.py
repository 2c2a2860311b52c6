"""Scoring a classifier: each image counts once, for its likeliest class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibration.scoring import best_threshold, rounded


@dataclass(frozen=True, eq=False)
class LabelScores:
    name: str
    objects: int  # Images of this class.
    precision: float
    recall: float
    f1: float
    threshold: float
    best_threshold: float  # The peak of the smoothed F1 curve; `threshold` if no image was ever right.
    found: (
        np.ndarray
    )  # For each of its images, in order: whether it was right, and at least at the threshold.

    @property
    def headline(self) -> float:
        return self.recall

    @property
    def recall_at_threshold(self) -> float:
        return int(self.found.sum()) / max(self.objects, 1)

    def as_dict(self) -> dict[str, Any]:
        return {"name": self.name, "images": self.objects} | rounded(
            self, "precision", "recall", "f1", "threshold", "recall_at_threshold"
        )


@dataclass(frozen=True, eq=False)
class ClassifierScores:
    """Precision, recall and F1 are means over the classes that have images."""

    HEADLINE = "accuracy"

    images: int
    accuracy: float
    precision: float
    recall: float
    f1: float
    classes: list[LabelScores]
    confusion: np.ndarray  # Rows are true, and columns predicted.

    @property
    def headline(self) -> float:
        return self.accuracy

    def summary(self) -> str:
        return f"accuracy {self.accuracy:.3f}, F1 {self.f1:.3f}"

    def as_dict(self) -> dict[str, Any]:
        return {
            **rounded(self, "images", "accuracy", "precision", "recall", "f1"),
            "classes": [scores.as_dict() for scores in self.classes],
            "confusion": self.confusion.tolist(),
        }


def score_classes(
    true_ids: np.ndarray,
    probabilities: np.ndarray,
    names: Sequence[str],
    thresholds: Sequence[float] | None = None,
) -> ClassifierScores:
    """`probabilities` is (images, classes). The thresholds bear only on each class's `found`."""
    true_ids, probabilities = np.asarray(true_ids, int), np.asarray(probabilities, np.float32)
    if not len(true_ids) or probabilities.shape != (len(true_ids), len(names)):
        raise ValueError("scoring needs at least one image, and for each a probability of every class")
    chosen, scores = probabilities.argmax(axis=1), probabilities.max(axis=1)
    confusion = np.zeros((len(names),) * 2, int)
    np.add.at(confusion, (true_ids, chosen), 1)

    def one(index: int, name: str) -> LabelScores:
        threshold = 0.0 if thresholds is None else float(thresholds[index])
        true, said = true_ids == index, chosen == index
        hits, images, claims = int((true & said).sum()), int(true.sum()), int(said.sum())
        right, counted = (-np.sort(-scores[rows]) for rows in (true & said, said))
        return LabelScores(
            name=name,
            objects=images,
            precision=hits / max(claims, 1),
            recall=hits / max(images, 1),
            f1=2 * hits / max(claims + images, 1),
            threshold=threshold,
            best_threshold=best_threshold(right, counted, images) or threshold,
            found=(said & (scores >= np.float32(threshold)))[true],
        )

    classes = [one(index, name) for index, name in enumerate(names)]
    means = np.mean([(it.precision, it.recall, it.f1) for it in classes if it.objects], axis=0).tolist()
    precision, recall, f1 = means
    accuracy = float(np.mean(chosen == true_ids))
    return ClassifierScores(len(true_ids), accuracy, precision, recall, f1, classes, confusion)
