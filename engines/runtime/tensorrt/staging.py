"""Packing a frame for the GPU: the threshold, the letterbox's taps, and only the pixels that they read.

Bilinear scaling reads at most two of the frame's rows for each row of the input, however tall the frame is.
So a third of a 1080p or 4K frame is copied and uploaded for a 640-pixel input, and one buffer of a fixed size
holds any frame.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from engines.runtime.head import logit
from engines.runtime.letterbox import Letterbox
from engines.runtime.tensorrt.copiers import take_rows
from engines.runtime.tensorrt.kernels import TAP, WEIGHT_ONE

# The threshold comes first, padded to a tap's alignment.
TAPS_AT = TAP.itemsize
# Holds whole rows of a 12-megapixel photo for a 640-pixel input. Whole rows are much the quickest to copy.
_MIN_PIXEL_BYTES = 12 << 20


def pixels_at(input_size: tuple[int, int]) -> int:
    return TAPS_AT + sum(input_size) * TAP.itemsize


def capacity(input_size: tuple[int, int]) -> int:
    """The bytes that any frame fits in: at worst, four pixels for each of the input's."""
    return pixels_at(input_size) + max(_MIN_PIXEL_BYTES, 4 * 3 * input_size[0] * input_size[1])


@dataclass(frozen=True, slots=True)
class _Selection:
    rows: np.ndarray
    columns: np.ndarray
    taps: np.ndarray


def _sample(frame_side: int, scaled_side: int) -> tuple[np.ndarray, np.ndarray]:
    """For each scaled pixel: its two neighbours in the frame, as (2, n), and the second one's weight."""
    centres = ((np.arange(scaled_side) + 0.5) * (frame_side / scaled_side) - 0.5).clip(0, frame_side - 1)
    first = centres.astype(np.intp)
    weights = np.rint((centres - first) * WEIGHT_ONE)
    return np.stack([first, first + (weights > 0)]), weights


def _taps(offsets: np.ndarray, weights: np.ndarray, start: int, input_side: int) -> np.ndarray:
    taps = np.zeros(input_side, TAP)
    taps["first"] = -1
    inside = taps[start : start + len(weights)]
    inside["first"], inside["second"], inside["weight"] = *offsets, weights
    return taps


@lru_cache(maxsize=32)
def _select(frame_size: tuple[int, int], input_size: tuple[int, int]) -> _Selection:
    box = Letterbox.fit(frame_size, input_size)
    xs, x_weights = _sample(frame_size[0], box.width)
    ys, y_weights = _sample(frame_size[1], box.height)
    rows = np.unique(ys)
    whole_rows_fit = pixels_at(input_size) + len(rows) * frame_size[0] * 3 <= capacity(input_size)
    columns = np.arange(frame_size[0]) if whole_rows_fit else np.unique(xs)
    across = _taps(columns.searchsorted(xs) * 3, x_weights, box.left, input_size[0])
    down = _taps(rows.searchsorted(ys) * len(columns) * 3, y_weights, box.top, input_size[1])
    return _Selection(rows, columns, np.concatenate([across, down]).view(np.uint8))


def stage(
    buffer: np.ndarray,
    frame: np.ndarray,
    conf: float,
    input_size: tuple[int, int],
    copy: Callable[[np.ndarray, np.ndarray, np.ndarray], None] = take_rows,
) -> int:
    """Fill the start of a uint8 buffer of `capacity` bytes, and say how many were used."""
    height, width = frame.shape[:2]
    chosen = _select((width, height), input_size)
    start = pixels_at(input_size)
    end = start + len(chosen.rows) * len(chosen.columns) * 3
    buffer[:4].view(np.float32)[0] = logit(conf)
    buffer[TAPS_AT:start] = chosen.taps
    pixels = buffer[start:end].reshape(len(chosen.rows), len(chosen.columns), 3)
    # In its default mode `take` writes to a temporary first, and it copies all of a strided source.
    if len(chosen.columns) < width:
        np.take(frame[chosen.rows], chosen.columns, axis=1, out=pixels, mode="clip")
    elif frame.flags.c_contiguous:
        copy(frame, chosen.rows, pixels)
    elif len(chosen.rows) == height:
        pixels[:] = frame
    else:
        pixels[:] = frame[chosen.rows]
    return end
