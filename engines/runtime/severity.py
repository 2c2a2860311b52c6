"""The diseased share of a leaf, from the texture pipeline's segmentation. Needs only OpenCV."""

from collections.abc import Sequence

import cv2
import numpy as np

from engines.runtime.detections import Detections
from engines.runtime.opinion import cut_out, label_words
from engines.runtime.texture.segmentation import SIDE, segment

MIN_SIDE = 24
"""In pixels. A smaller box shows a speck, not a leaf."""
_MIDDLE = slice(SIDE * 2 // 5, SIDE * 3 // 5)
_SOIL_BORDER = SIDE // 10
_NO_LEAF = {"fruit", "berry", "berries", "blossom", "flower", "stem", "tuber"}


def diseased_share(image: np.ndarray) -> float | None:
    """How much of the leaf in a BGR image is yellow or brown, from 0 to 1. None if its middle is no leaf."""
    if min(image.shape[:2]) < MIN_SIDE:
        return None
    parts = segment(image)
    if parts.leaf[_MIDDLE, _MIDDLE].mean() < 0.5:
        return None
    return round(float(parts.lesion[parts.leaf & ~_soil(parts.lesion)].mean()), 3)


def _soil(lesion: np.ndarray) -> np.ndarray:
    """Soil has a lesion's colour, but lies along the border of a leaf's box and stays out of its middle."""
    count, patches = cv2.connectedComponents(lesion.view(np.uint8))
    border = np.concatenate([patches[0], patches[-1], patches[:, 0], patches[:, -1]])
    is_soil = np.bincount(border, minlength=count) >= _SOIL_BORDER
    is_soil[0] = is_soil[patches[_MIDDLE, _MIDDLE]] = False
    return is_soil[patches]


def severity(frame: np.ndarray, label: str, xyxy: Sequence[float]) -> float | None:
    """The diseased share in one box. None for a label that names another part, such as `Fruit Rot`."""
    other_part = any({word, word.removesuffix("s")} & _NO_LEAF for word in label_words(label))
    return None if other_part else diseased_share(cut_out(frame, xyxy))


def severities(frame: np.ndarray, found: Detections) -> list[float | None]:
    """One for each row of `found`."""
    return [severity(frame, *row) for row in zip(found.labels, found.xyxy.tolist(), strict=True)]
