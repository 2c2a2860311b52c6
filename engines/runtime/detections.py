"""What was found in one frame."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True, eq=False)
class Detections:
    """One row per object, the highest score first."""

    xyxy: np.ndarray
    """(n, 4) float32, in the frame's own pixels."""
    scores: np.ndarray
    class_ids: np.ndarray
    names: tuple[str, ...]
    """The model's label for each class id."""
    size: tuple[int, int]
    """The frame's width and height."""
    timing_ms: dict[str, float] = field(default_factory=dict)
    """preprocess, inference and postprocess."""
    probabilities: np.ndarray | None = None
    """A classifier's softmax, one for each of `names`."""

    @property
    def labels(self) -> list[str]:
        return [self.names[class_id] for class_id in self.class_ids]

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, rows: np.ndarray) -> "Detections":
        """The rows named by a mask or by indices."""
        return replace(self, xyxy=self.xyxy[rows], scores=self.scores[rows], class_ids=self.class_ids[rows])

    def as_record(self, source: str, frame: int) -> dict[str, Any]:
        """The public JSON form of one frame's result."""
        rows = zip(self.labels, self.scores.tolist(), self.xyxy.tolist(), strict=True)
        return {
            "v": 1,
            "source": source,
            "frame": frame,
            "size": list(self.size),
            "detections": [
                {"label": label, "score": round(score, 4), "box": [round(edge, 1) for edge in box]}
                for label, score, box in rows
            ],
            "timing_ms": {stage: round(ms, 3) for stage, ms in self.timing_ms.items()},
        }
