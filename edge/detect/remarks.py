"""What `--second-opinion` and `--severity` add to each box."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np

from engines import Detections, Detector
from engines.runtime.bundle import Bundle
from engines.runtime.opinion import SecondOpinion, require_classifier, warn_if_unrelated
from engines.runtime.severity import severities

Remarks = list[dict[str, Any]]
"""For each box, the fields that were asked for."""
_STANCES = {True: " agrees", False: " differs", None: ""}


@contextmanager
def remarker(
    detector: Detector, classifier: str | None, severity: bool
) -> Iterator[Callable[[np.ndarray, Detections], Remarks]]:
    def remark(frame: np.ndarray, found: Detections) -> Remarks:
        columns: dict[str, list[Any]] = {}
        if severity:
            columns["severity"] = severities(frame, found)
        if ask:
            columns["second_opinion"] = [asdict(opinion) for opinion in ask(frame, found)]
        return [{name: column[row] for name, column in columns.items()} for row in range(len(found))]

    with ExitStack() as stack:
        ask = None
        if classifier is not None:
            bundle = require_classifier(Bundle.load(classifier))
            warn_if_unrelated(detector.bundle, bundle)
            ask = SecondOpinion(stack.enter_context(Detector(bundle, backend=detector.backend)))
        yield remark


def in_words(remark: dict[str, Any], brief: bool = False) -> str:
    """To follow a box's label and score."""
    words = ""
    if (share := remark.get("severity")) is not None:
        words += f", {share:.0%}" if brief else f", severity {share:.0%}"
    if opinion := remark.get("second_opinion"):
        said = f"{opinion['label']} {opinion['score']:.2f}"
        if not brief:
            words += f"; second opinion{_STANCES[opinion['agrees']]}: {said}"
        else:
            words += "; agreed" if opinion["agrees"] else f"; or {said}"
    return words
