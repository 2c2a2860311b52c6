"""How a classifier rides on the detectors' back ends.

Its graph has one output: `logits` (1, 1, classes), less their maximum. A back end takes each class for an
anchor and, at a threshold of 0, gives back the sigmoid of every one. At or below a logit of 0 a float32
sigmoid loses nothing, so the softmax can be had from those.

A model that works on statistics of the frame gets them as an image one pixel high: each is a pixel, whose
three bytes are a fixed-point number.
"""

import numpy as np

from calibration.errors import LeafscoutError
from engines.runtime.head import Candidates
from engines.runtime.manifest import Manifest

BYTE_WORTHS = (2.0**-8, 2.0**-16, 2.0**-24)


def probabilities(found: Candidates, manifest: Manifest) -> np.ndarray:
    """The softmax. A NaN passes no threshold, and must not pass for a frame with no disease in it."""
    if len(found.scores) != len(manifest.labels):
        raise LeafscoutError(
            f"{manifest.name} overflowed on a frame, and gave no scores: try another precision"
        )
    odds = found.scores / (1 - found.scores)
    return odds / odds.sum()


def pack(scaled: np.ndarray) -> np.ndarray:
    """Features, clipped to 0..1 as in training, as a (1, features, 3) uint8 frame."""
    steps = np.clip(np.rint(np.nan_to_num(scaled) / BYTE_WORTHS[2]), 0, (1 << 24) - 1)
    return (steps.astype(np.int64)[None, :, None] >> (16, 8, 0) & 0xFF).astype(np.uint8)


def view(frame: np.ndarray, manifest: Manifest) -> np.ndarray:
    """What the back end is given: the frame itself, or its features if the model works on those."""
    if manifest.features is None:
        return frame
    from engines.runtime.texture import features

    low, high = np.array(manifest.features.low), np.array(manifest.features.high)
    return pack((features(frame) - low) / np.where(high > low, high - low, 1))
