"""A photo of one leaf, divided into background, healthy tissue and lesion. Needs only OpenCV.

Left to itself, K-means with k = 3 splits a photo into leaf, ground and shadow. So Otsu's threshold sets the
background apart first, and K-means divides the leaf in two.
"""

from dataclasses import dataclass

import cv2
import numpy as np

SIDE = 200
# Colours are in CIELAB. A hue is the angle of (a, b): brown is near 70 degrees, yellow 100 and green 130.
MIN_LEAFINESS = 6.0
"""Green, yellow and brown all have b above a, by at least this. Grey, white, red and blue do not."""
BROWN_HUE, DEAD_HUE, PALE_HUE, GREEN_HUE = 80.0, 100.0, 114.0, 135.0
"""Tissue below `DEAD_HUE` is always lesion, and above `PALE_HUE` never."""
HUE_GAP = 12.0
"""Between those, it is lesion if it lies this far below the leaf's greener cluster."""
MIN_CHROMA = 5.0
"""Glare and deep shade have less, and their hue is noise. So has what the sky lights blue."""
LIGHTNESS_WEIGHT = 0.1
"""At full weight the two clusters would be sun and shade."""
_RIM = np.ones((5, 5), np.uint8)


@dataclass(frozen=True, slots=True, eq=False)
class Segments:
    """All at `SIDE` x `SIDE`."""

    image: np.ndarray
    """Smoothed, BGR."""
    leaf: np.ndarray
    lesion: np.ndarray
    """Part of `leaf`."""


def segment(frame: np.ndarray) -> Segments:
    shrinks = min(frame.shape[:2]) >= 2 * SIDE
    image = cv2.resize(frame, (SIDE, SIDE), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)
    image = cv2.GaussianBlur(image, (5, 5), 1.0)
    lightness, a, b = (it.astype(np.float32) for it in cv2.split(cv2.cvtColor(image, cv2.COLOR_BGR2LAB)))
    lightness, a, b = lightness / 2.55, a - 128, b - 128
    leaf = _leaf(b - a)
    lesion = np.zeros_like(leaf)
    coloured = leaf & (np.hypot(a, b) >= MIN_CHROMA) & (np.abs(a) > -b)
    if coloured.any():
        # Purple wraps round to below brown, and bluish green stays above green.
        hue = (np.degrees(np.arctan2(b[coloured], a[coloured])) + 90) % 360 - 90
        paler, green = _cluster(hue.clip(BROWN_HUE, GREEN_HUE), lightness[coloured])
        # A healthy leaf has a paler cluster too, so only what is yellow or brown in it counts.
        lesion[coloured] = (hue < DEAD_HUE) | (paler & (hue < min(PALE_HUE, green - HUE_GAP)))
    return Segments(image, leaf, lesion)


def _leaf(leafiness: np.ndarray) -> np.ndarray:
    levels = np.clip(leafiness + 64, 0, 255).astype(np.uint8)
    otsu = cv2.threshold(levels, 0, 1, cv2.THRESH_OTSU)[0] - 64
    duller = leafiness[leafiness <= otsu]
    # Otsu always finds two parts. Where the duller one is coloured too, both are leaf.
    ground = min(float(np.median(duller)), MIN_LEAFINESS) if duller.size else 0.0
    mask = (leafiness > max(min(otsu, ground + 10), MIN_LEAFINESS)).view(np.uint8)
    mask = cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, _RIM)
    outlines = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    areas = np.array([cv2.contourArea(outline) for outline in outlines])
    # A lesion can cut a leaf in two. The outlines are filled, since a dead spot is as grey as the ground.
    large = [outlines[index] for index in np.flatnonzero(areas >= 0.15 * areas.max(initial=0))]
    filled = cv2.drawContours(np.zeros_like(mask), large, -1, 1, cv2.FILLED)
    # The blur mixes the rim with the ground, which would pass for a lesion all round the leaf.
    return cv2.erode(filled, _RIM).view(bool)


def _cluster(hue: np.ndarray, lightness: np.ndarray) -> tuple[np.ndarray, float]:
    """Which pixels are in the less green cluster, and the other cluster's hue."""
    # Starting from these labels, K-means draws no random number.
    seeds = (hue < hue.mean()).astype(np.int32)[:, None]
    if seeds.all() or not seeds.any():
        return np.zeros(len(hue), bool), float(hue.mean())
    points = np.column_stack([hue, LIGHTNESS_WEIGHT * lightness])
    stop = cv2.TERM_CRITERIA_MAX_ITER | cv2.TERM_CRITERIA_EPS, 10, 0.1
    _, labels, centres = cv2.kmeans(points, 2, seeds, stop, 1, cv2.KMEANS_USE_INITIAL_LABELS)
    return labels[:, 0] == centres[:, 0].argmin(), float(centres[:, 0].max())
