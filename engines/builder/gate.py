"""Whether INT8 is close enough to FP32 to fly."""

import math
from typing import Any

from calibration.classes import LabelScores
from calibration.scoring import ClassScores
from engines.runtime.evaluate import Measurement

RECALL_BUDGET = 0.03
SCORE_BUDGET = 0.1


def _lost_recall(before: ClassScores | LabelScores, after: ClassScores | LabelScores) -> bool:
    """Objects near the threshold cross it both ways by chance: allow two deviations of that."""
    lost, gained = int((before.found & ~after.found).sum()), int((after.found & ~before.found).sum())
    return lost - gained > RECALL_BUDGET * before.objects + 2 * math.sqrt(lost + gained)


def faults(fp32: Measurement, int8: Measurement, budget_points: float) -> list[str]:
    """What INT8 lost beyond its budget, in words. Nothing means that it passes."""
    found = []
    before, after = fp32.scores, int8.scores
    pairs: list[tuple[Any, Any]] = list(zip(before.classes, after.classes, strict=True))
    pairs = [pair for pair in pairs if pair[0].objects]
    # Rounded, so that 3 images of 300 are a point and not a hair more.
    if (points := round(100 * (before.headline - after.headline), 6)) > budget_points:
        worst = sorted(pairs, key=lambda pair: pair[1].headline - pair[0].headline)[:3]
        losses = ", ".join(f"{a.name} {100 * (b.headline - a.headline):+.1f}" for a, b in worst)
        found.append(
            f"{before.HEADLINE} fell from {before.headline:.3f} to {after.headline:.3f}: "
            f"{points:.1f} points, against a budget of {budget_points:g} (worst classes: {losses})"
        )
    found += [
        f"{a.name}: recall at {a.threshold:.2f} fell from {a.found.mean():.2f} to {b.found.mean():.2f} "
        f"({a.objects} objects)"
        for a, b in pairs
        if _lost_recall(a, b)
    ]
    # mAP sees only the order of the scores, and a threshold that a user sets later sees their size.
    if abs(int8.confidence - fp32.confidence) > SCORE_BUDGET * fp32.confidence:
        found.append(f"the mean best score moved from {fp32.confidence:.2f} to {int8.confidence:.2f}")
    return found
