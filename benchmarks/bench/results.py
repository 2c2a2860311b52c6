"""A benchmark run, as it is saved."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ValidationError

from calibration.errors import LeafscoutError, describe_invalid


class Spread(BaseModel):
    """Milliseconds."""

    p50: float
    p95: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        p50, p95, p99 = np.percentile(values, (50, 95, 99)).round(3).tolist()
        return cls(p50=p50, p95=p95, p99=p99)


class Heat(BaseModel):
    """None wherever this machine has no sensor."""

    watts: float | None = None
    joules_per_frame: float | None = None
    peak_c: float | None = None
    throttled: bool | None = None


class Result(BaseModel):
    """One precision of ours, or one export of the peer's."""

    name: str
    peer: bool = False
    fps: float
    """The median of the rounds, flat out."""
    findings_per_frame: float
    stages_ms: dict[str, Spread]
    latency_ms: Spread
    """One frame at a time, back to back."""
    paced_ms: Spread
    """One frame at a time, at the camera's pace."""
    heat: Heat
    paced_heat: Heat
    subscriber_ms: Spread | None = None
    """From capture to a subscriber, through the daemon and a broker, at the camera's pace."""
    start_s: float | None = None
    """From a new process to its first result, with the compiled model cached."""
    memory_mib: float | None = None
    map50: float | None = None
    map50_95: float | None = None
    accuracy: float | None = None
    """A classifier's, in place of mAP."""


class Run(BaseModel):
    v: Literal[1] = 1
    model: str
    machine: str
    power_mode: str | None
    source: str
    frame_size: tuple[int, int]
    input_size: tuple[int, int]
    camera_fps: float
    broker: str
    scored_on: str | None
    results: list[Result]

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except (ValidationError, UnicodeDecodeError) as error:
            reason = describe_invalid(error)[:200] if isinstance(error, ValidationError) else "not UTF-8"
            raise LeafscoutError(f"{path} is not a run saved by `bench --out FILE.json` ({reason})") from None
