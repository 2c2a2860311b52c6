"""What a bundle says of itself."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, model_validator

from engines.runtime.head import anchor_table

# A bundle carries the earliest format that can hold it, so a fleet on an older release still takes detectors.
FORMATS = {"detect": 1, "classify": 2}
PRECISIONS = ("fp32", "fp16", "int8")
MAX_INPUT_SIDE = 4096
DEFAULT_IOU = 0.7

Share = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=1, le=MAX_INPUT_SIDE)]


class Gate(BaseModel):
    """How INT8 fared against FP32 on the validation split."""

    status: Literal["passed", "skipped"]
    budget_points: float | None = None
    float_layers: list[str] = []
    """Convolutions that were taken out of INT8 to meet the budget."""


class Features(BaseModel):
    """Statistics of the frame, computed on the CPU, that the network takes in place of its pixels."""

    kind: Literal["texture"] = "texture"
    low: list[FiniteFloat]
    high: list[FiniteFloat]
    """Each one's range in training, which is scaled to 0..1."""


class Manifest(BaseModel):
    format: int = FORMATS["detect"]
    name: str
    task: Literal["detect", "classify"] = "detect"
    labels: list[str] = Field(min_length=1)
    input_size: tuple[Side, Side]
    """Width and height."""
    strides: list[Literal[4, 8, 16, 32, 64]] = []
    """A detector's levels."""
    features: Features | None = None
    precisions: list[Literal["fp32", "fp16", "int8"]] = Field(min_length=1)
    conf: Share = 0.25
    iou: Share = DEFAULT_IOU
    thresholds: dict[str, Share] = {}
    """The score at which each label deserves an alert, from the validation curves."""
    fp32_nodes: list[str] = []
    """Nodes, named alike in both graphs, that would overflow FP16."""
    gate: Gate | None = None
    accuracy: dict[str, dict[str, Any]] = {}
    """Validation figures for each measured precision."""
    provenance: dict[str, Any] = {}

    @model_validator(mode="after")
    def _thresholds_name_labels(self) -> "Manifest":
        if unknown := set(self.thresholds) - set(self.labels):
            raise ValueError(f"thresholds name unknown labels: {sorted(unknown)}")
        return self

    @model_validator(mode="after")
    def _fits_its_task(self) -> "Manifest":
        self.format = FORMATS[self.task]
        if self.task == "detect" and (not self.strides or self.features):
            raise ValueError("a detector has strides, and no features")
        if self.task == "detect" and any(side % 32 for side in self.input_size):
            raise ValueError("a detector's input_size must be multiples of 32")
        if (it := self.features) and not self.input_size == (len(it.low), 1) == (len(it.high), 1):
            raise ValueError("input_size must be one pixel for each of the features")
        return self

    def anchors(self) -> np.ndarray:
        """As `head.anchor_table` gives them. A classifier has one for each class, and they have no place."""
        if self.task == "classify":
            return np.ones((len(self.labels), 3), np.float32)
        return anchor_table(self.input_size, self.strides)

    @property
    def scores_per_anchor(self) -> int:
        return 1 if self.task == "classify" else len(self.labels)

    def threshold(self, label: str) -> float:
        return self.thresholds.get(label, self.conf)
