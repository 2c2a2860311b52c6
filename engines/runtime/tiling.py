"""Large frames, looked at in overlapping tiles, since shrinking them erases small lesions."""

import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from calibration.boxes import areas, intersections
from calibration.errors import LeafscoutError
from engines.runtime.detections import Detections
from engines.runtime.detector import Detector, in_order
from engines.runtime.seams import merge

TILE_MODES = ("auto", "on", "off")
AUTO_MIN_PIXELS = 6_000_000
"""Between 1440p and 4K."""
SHRINK = 1.5
"""A tile's side, as a multiple of the network's input."""
OVERLAP = 0.25
MAX_SCALE_STEP = 4
"""Beyond this, an object can be too large for a tile and too small for the whole frame."""
LARGE_SCORE, LARGE_WEIGHT = 0.25, 0.02
"""An object hints at a close-up from this score on, if its score times its share of the frame is this."""
SURE_SCORE, SURVEY_OBJECTS = 0.6, 2
"""It is no close-up if the largest tiles show this many objects, this surely, that the whole frame missed."""


def _starts(extent: int, side: int, overlap: float) -> list[int]:
    count = math.ceil((extent - side) / (side * (1 - overlap))) + 1
    return np.linspace(0, extent - side, count).round().astype(int).tolist()


def grid(size: tuple[int, int], tile_size: tuple[int, int], overlap: float) -> list[tuple[int, ...]]:
    """x1, y1, x2, y2 of the fewest tiles that cover a frame with this much overlap."""
    width, height = min(tile_size[0], size[0]), min(tile_size[1], size[1])
    xs, ys = _starts(size[0], width, overlap), _starts(size[1], height, overlap)
    return [(x, y, x + width, y + height) for y in ys for x in xs]


def plan_tiles(size: tuple[int, int], tile_size: tuple[int, int], overlap: float) -> np.ndarray:
    """The whole frame, then middle-sized tiles if the frame is far larger than a tile, then the tiles."""
    ratio = max(size[0] / tile_size[0], size[1] / tile_size[1])
    windows: list[tuple[int, ...]] = [(0, 0, *size)]
    if ratio > MAX_SCALE_STEP:
        width, height = (round(side * math.sqrt(ratio)) for side in tile_size)
        windows += grid(size, (width, height), overlap)
    if ratio > 1:
        windows += grid(size, tile_size, overlap)
    return np.array(windows)


class TiledDetector:
    """Stands in for a `Detector`, which it does not own or close.

    `mode` is "on", "off", or "auto", which tiles frames of 6 megapixels and more, unless they prove to be
    close-ups. A tile is `shrink` times the network's input, and shares at least `overlap` of its side with
    the next. A classifier is never tiled, since it judges the whole frame.
    """

    def __init__(
        self, detector: Detector, mode: str = "auto", *, shrink: float = SHRINK, overlap: float = OVERLAP
    ) -> None:
        if mode not in TILE_MODES:
            raise LeafscoutError(f"unknown tiling mode {mode!r}: choose from {', '.join(TILE_MODES)}")
        if not (0.5 <= shrink <= 64 and 0 <= overlap <= 0.75):
            raise LeafscoutError("a tile's shrink must be from 0.5 to 64, and its overlap from 0 to 0.75")
        if detector.bundle.manifest.task == "classify":
            mode = "off"
        self.detector, self.mode, self.depth = detector, mode, detector.depth
        width, height = detector.bundle.manifest.input_size
        self._tile_size, self._overlap = (round(width * shrink), round(height * shrink)), overlap

    def windows(self, size: tuple[int, int]) -> np.ndarray:
        """The most that the network looks at in a frame of this width and height, the whole frame first."""
        return plan_tiles(size, self._tile_size if self._tiles(size[0] * size[1]) else size, self._overlap)

    def __call__(self, frame: np.ndarray) -> Detections:
        return self.submit(frame).result() if self._tiles(np.size(frame) // 3) else self.detector(frame)

    def submit(self, frame: np.ndarray) -> Future[Detections]:
        """Returns once the back end has taken the last tile. "auto" waits for the views that choose them."""
        whole = self.detector.submit(frame)
        windows = self.windows((frame.shape[1], frame.shape[0]))
        if len(windows) == 1:
            return whole
        parts = [whole]
        result: Future[Detections] = Future()
        result.set_running_or_notify_cancel()

        def look_at(tiles: np.ndarray) -> None:
            parts.extend(self.detector.submit(frame[y1:y2, x1:x2]) for x1, y1, x2, y2 in tiles)

        if self.mode == "auto" and not whole.exception() and _shows_large_object(whole.result()):
            sizes = windows[1:, 2:] - windows[1:, :2]
            look_at(windows[1:][(sizes == sizes[0]).all(axis=1)])
            if (found := _as_close_up(parts, windows[: len(parts)], self.detector.iou)) is not None:
                result.set_result(found)
                return result
        look_at(windows[len(parts) :])
        others = threading.Semaphore(len(parts) - 1)

        def finish_if_last(_: Future[Detections]) -> None:
            if others.acquire(blocking=False):
                return
            try:
                result.set_result(_joined([part.result() for part in parts], windows, self.detector.iou))
            except Exception as error:
                result.set_exception(error)

        for part in parts:
            part.add_done_callback(finish_if_last)
        return result

    def stream(self, frames: Iterable[np.ndarray]) -> Iterator[Detections]:
        return in_order(self.submit, self.depth, frames)

    def _tiles(self, pixels: int) -> bool:
        return self.mode == "on" or (self.mode == "auto" and pixels >= AUTO_MIN_PIXELS)


def _shows_large_object(whole: Detections) -> bool:
    weights = whole.scores * areas(whole.xyxy) / math.prod(whole.size)
    return bool(((whole.scores >= LARGE_SCORE) & (weights >= LARGE_WEIGHT)).any())


def _as_close_up(parts: Sequence[Future[Detections]], windows: np.ndarray, iou: float) -> Detections | None:
    """The result from the whole frame and the largest tiles, or None if the frame is no close-up.

    A close-up's tiles show a leaf's texture, which the network was not trained on and takes for lesions.
    """
    if any(part.exception() for part in parts):
        return None
    whole, *tiles = (part.result() for part in parts)
    found = _joined([whole, *(tile.select(tile.scores >= SURE_SCORE) for tile in tiles)], windows, iou)
    is_new = intersections(found.xyxy, whole.xyxy).max(axis=1) < areas(found.xyxy) / 2
    return found if is_new.sum() < SURVEY_OBJECTS else None


def _joined(parts: Sequence[Detections], windows: np.ndarray, iou: float) -> Detections:
    started = time.perf_counter()
    found = merge(parts, windows, iou)
    timing_ms = {stage: sum(part.timing_ms[stage] for part in parts) for stage in parts[0].timing_ms}
    timing_ms["postprocess"] += (time.perf_counter() - started) * 1e3
    return replace(found, timing_ms=timing_ms)
