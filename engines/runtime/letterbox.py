"""Fitting a frame into the network's input, and mapping boxes back."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np

PAD_VALUE = 114


@dataclass(frozen=True)
class Letterbox:
    """Where a frame lies in the input. Sizes are width and height. Rounds as Ultralytics does."""

    frame_size: tuple[int, int]
    width: int
    height: int
    left: int
    top: int

    @classmethod
    @lru_cache(maxsize=64)
    def fit(cls, frame_size: tuple[int, int], input_size: tuple[int, int]) -> "Letterbox":
        scale = min(input_size[0] / frame_size[0], input_size[1] / frame_size[1])
        width, height = (max(1, round(side * scale)) for side in frame_size)
        return cls(frame_size, width, height, (input_size[0] - width) // 2, (input_size[1] - height) // 2)

    def to_frame(self, xyxy: np.ndarray) -> np.ndarray:
        """Boxes in input pixels, as boxes in the frame's, clipped to it."""
        offset, scale, extent = self._mapping
        return np.minimum(np.maximum((xyxy - offset) * scale, 0), extent)

    @cached_property
    def _mapping(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        extent = np.array(self.frame_size * 2, np.float32)
        offset = np.array((self.left, self.top) * 2, np.float32)
        return offset, extent / np.array((self.width, self.height) * 2, np.float32), extent


def preprocess(frame: np.ndarray, input_size: tuple[int, int]) -> np.ndarray:
    """The network's input for a BGR frame: (1, height, width, 3) uint8, still BGR."""
    box = Letterbox.fit((frame.shape[1], frame.shape[0]), input_size)
    canvas = np.empty((1, input_size[1], input_size[0], 3), np.uint8)
    bottom, right = box.top + box.height, box.left + box.width
    canvas[0, : box.top] = canvas[0, bottom:] = canvas[0, :, : box.left] = canvas[0, :, right:] = PAD_VALUE
    window = canvas[0, box.top : bottom, box.left : right]
    # At an odd whole ratio, as from 1080p to 640, each bilinear sample falls on one pixel: twice as fast.
    ratio = frame.shape[1] // box.width
    on_pixels = ratio % 2 == 1 and box.frame_size == (box.width * ratio, box.height * ratio)
    method = cv2.INTER_NEAREST_EXACT if on_pixels else cv2.INTER_LINEAR
    cv2.resize(frame, (box.width, box.height), dst=window, interpolation=method)
    return canvas
