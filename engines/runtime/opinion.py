"""A classifier's second opinion on what a detector has found."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibration.errors import LeafscoutError
from engines.runtime.bundle import Bundle
from engines.runtime.detections import Detections
from engines.runtime.detector import Detector

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Opinion:
    label: str
    """The classifier's likeliest class for the box."""
    score: float
    agrees: bool | None
    """Whether that is the detector's label. None if the classifier has no class of that name."""
    model: str


def require_classifier(bundle: Bundle) -> Bundle:
    if bundle.manifest.task != "classify":
        raise LeafscoutError(
            f"{bundle.manifest.name} is a detector, and a second opinion comes from a classifier, "
            "such as tomato-classifier"
        )
    return bundle


def cut_out(frame: np.ndarray, xyxy: Sequence[float]) -> np.ndarray:
    """What a box in the frame's pixels holds: at least one pixel."""
    x1, y1, x2, y2 = (max(0, round(edge)) for edge in xyxy)
    x1, y1 = min(x1, frame.shape[1] - 1), min(y1, frame.shape[0] - 1)
    return frame[y1 : max(y2, y1 + 1), x1 : max(x2, x1 + 1)]


def label_words(label: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label).casefold()))


def same_class(label: str, classes: Sequence[str]) -> str | None:
    """The class with the same words as `label`, but for `leaf` and those in every class, such as the crop."""
    idle = set.intersection(*map(label_words, classes)) | {"leaf", "leaves"}
    matches = [name for name in classes if label_words(name) - idle == label_words(label) - idle]
    return label if label in classes else matches[0] if len(matches) == 1 else None


def warn_if_unrelated(detector: Bundle, classifier: Bundle) -> None:
    if not any(same_class(label, classifier.manifest.labels) for label in detector.manifest.labels):
        names = classifier.manifest.name, detector.manifest.name
        log.warning("%s has none of %s's labels, so it can never agree. Is it for the same crop?", *names)


class SecondOpinion:
    """Asks a classifier, opened as a `Detector` that it does not own or close. Any thread may use it."""

    def __init__(self, classifier: Detector) -> None:
        require_classifier(classifier.bundle)
        self.classifier = classifier

    def __call__(self, frame: np.ndarray, found: Detections) -> list[Opinion]:
        """One for each row of `found`."""
        results = self.classifier.stream(cut_out(frame, xyxy) for xyxy in found.xyxy.tolist())
        return [self._judge(label, result) for label, result in zip(found.labels, results, strict=True)]

    def on_box(self, frame: np.ndarray, label: str, xyxy: Sequence[float]) -> Opinion:
        return self._judge(label, self.classifier.submit(cut_out(frame, xyxy)).result())

    def _judge(self, label: str, result: Detections) -> Opinion:
        shares, model = result.probabilities, self.classifier.bundle.model_id
        assert shares is not None
        said, same = result.names[shares.argmax()], same_class(label, result.names)
        return Opinion(said, round(float(shares.max()), 4), None if same is None else said == same, model)
