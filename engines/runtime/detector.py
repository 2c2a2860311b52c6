"""Frames in, detections out."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from calibration.errors import LeafscoutError
from calibration.images import MAX_PIXELS
from engines.runtime import classifier, selftest
from engines.runtime.backend import Backend, open_backend
from engines.runtime.bundle import Bundle
from engines.runtime.detections import Detections
from engines.runtime.head import Candidates
from engines.runtime.letterbox import Letterbox
from engines.runtime.nms import MAX_DETECTIONS, suppress

log = logging.getLogger(__name__)


class Detector:
    """A bundle, compiled for this machine and self-tested. Any thread may use it.

    `bundle` is a path or a shipped model's name. `precision` defaults to INT8 if that passed the gate, else
    FP16. `backend` is "tensorrt", "cpu", or "auto": TensorRT wherever there is an NVIDIA GPU. `conf` and
    `iou` default to the bundle's.
    """

    def __init__(
        self,
        bundle: str | Path | Bundle,
        precision: str | None = None,
        *,
        backend: str = "auto",
        conf: float | None = None,
        iou: float | None = None,
    ) -> None:
        self.bundle = bundle if isinstance(bundle, Bundle) else Bundle.load(bundle)
        self.precision = self.bundle.choose_precision(precision)
        self.labels = tuple(self.bundle.manifest.labels)
        self._classifies = self.bundle.manifest.task == "classify"
        self.conf = _share("conf", self.bundle.manifest.conf if conf is None else conf)
        self.iou = _share("iou", self.bundle.manifest.iou if iou is None else iou)
        # A library that the features need is missed now, and not at the first frame.
        self._prepare(np.zeros((1, 1, 3), np.uint8))
        opened = open_backend(backend, self.bundle, self.precision)
        try:
            selftest.check(opened, self.bundle, self.precision)
        except BaseException:
            opened.close()
            raise
        self._backend: Backend | None = opened
        self.backend, self.hardware, self.depth = opened.name, opened.description, opened.depth
        self.description = f"{self.bundle.model_id} in {self.precision} on {self.hardware}"
        log.info("Running %s", self.description)

    def __call__(self, frame: np.ndarray) -> Detections:
        """One (height, width, 3) uint8 BGR frame, as soon as possible."""
        size = _frame_size(frame)
        backend, (view, conf, spent_ms) = self._open(), self._prepare(frame)
        return self._finish(backend.infer(view, conf), size, spent_ms)

    def submit(self, frame: np.ndarray) -> Future[Detections]:
        """Start on a frame without waiting. Keep `depth` of them in flight for the most frames a second."""
        size = _frame_size(frame)
        backend, (view, conf, spent_ms) = self._open(), self._prepare(frame)
        result: Future[Detections] = Future()
        result.set_running_or_notify_cancel()

        def finish(done: Future[Candidates]) -> None:
            try:
                result.set_result(self._finish(done.result(), size, spent_ms))
            except Exception as error:
                result.set_exception(error)

        backend.submit(view, conf).add_done_callback(finish)
        return result

    def stream(self, frames: Iterable[np.ndarray]) -> Iterator[Detections]:
        """Every frame's detections, in order. Reads up to `depth` frames ahead."""
        return in_order(self.submit, self.depth, frames)

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Backend:
        if self._backend is None:
            raise LeafscoutError("this Detector is closed")
        return self._backend

    def _prepare(self, frame: np.ndarray) -> tuple[np.ndarray, float, float]:
        """The frame and the threshold for the back end, and the milliseconds that they took."""
        if not self._classifies:
            return frame, self.conf, 0.0
        started = time.perf_counter()
        view = classifier.view(frame, self.bundle.manifest)
        return view, 0.0, (time.perf_counter() - started) * 1e3

    def _finish(self, found: Candidates, size: tuple[int, int], prepare_ms: float) -> Detections:
        started = time.perf_counter()
        result = self._best_class(found, size) if self._classifies else self._best_boxes(found, size)
        result.timing_ms.update(found.timing_ms)
        result.timing_ms["preprocess"] += prepare_ms
        result.timing_ms["postprocess"] += (time.perf_counter() - started) * 1e3
        return result

    def _best_boxes(self, found: Candidates, size: tuple[int, int]) -> Detections:
        if not len(found.scores):  # Most frames of a healthy crop.
            return Detections(found.xyxy, found.scores, found.class_ids, self.labels, size)
        rows = suppress(found.xyxy, found.scores, found.class_ids, self.iou)[:MAX_DETECTIONS]
        xyxy = Letterbox.fit(size, self.bundle.manifest.input_size).to_frame(found.xyxy[rows])
        # A box that lay wholly in the padding has no area left.
        inside = (xyxy[:, 2:] > xyxy[:, :2]).all(axis=1)
        rows = rows[inside]
        return Detections(xyxy[inside], found.scores[rows], found.class_ids[rows], self.labels, size)

    def _best_class(self, found: Candidates, size: tuple[int, int]) -> Detections:
        shares = classifier.probabilities(found, self.bundle.manifest)
        best = shares.argmax()
        ids = np.array([best] if shares[best] > self.conf else [], np.intp)
        xyxy = np.full((len(ids), 4), (0, 0, *size), np.float32)
        return Detections(xyxy, shares[ids], ids, self.labels, size, probabilities=shares)


def in_order(
    submit: Callable[[np.ndarray], Future[Detections]], depth: int, frames: Iterable[np.ndarray]
) -> Iterator[Detections]:
    """Keep `depth` frames in flight, and give their results in the frames' order."""
    waiting: deque[Future[Detections]] = deque()
    source = iter(frames)
    while True:
        try:
            waiting.append(submit(next(source)))
        except StopIteration:
            break
        except Exception:
            # The frames before a bad one keep their results.
            yield from (future.result() for future in waiting)
            raise
        while waiting and (len(waiting) > depth or waiting[0].done()):
            yield waiting.popleft().result()
    yield from (future.result() for future in waiting)


def _share(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise LeafscoutError(f"{name} must be from 0 to 1, not {value}")
    return value


def _frame_size(frame: np.ndarray) -> tuple[int, int]:
    if not isinstance(frame, np.ndarray):
        raise LeafscoutError(f"a frame must be a NumPy array of BGR pixels, not {type(frame).__name__}")
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
        raise LeafscoutError(f"a frame must be (height, width, 3) uint8 BGR, not {frame.shape} {frame.dtype}")
    height, width = frame.shape[:2]
    if height * width > MAX_PIXELS:
        raise LeafscoutError(
            f"a {width}x{height} frame is over the limit of {MAX_PIXELS // 10**6} megapixels"
        )
    return width, height
