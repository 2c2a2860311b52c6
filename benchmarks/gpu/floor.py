"""The least that getting a frame to the GPU can cost."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import cycle, islice
from statistics import median

import numpy as np

from engines.runtime.tensorrt import staging
from engines.runtime.tensorrt.gpu import Gpu


def _median_ms(step: Callable[[np.ndarray], object], frames: Sequence[np.ndarray]) -> float:
    times = []
    for frame in islice(cycle(frames), 100):
        started = time.perf_counter()
        step(frame)
        times.append((time.perf_counter() - started) * 1e3)
    return median(times)


def _measure(gpu: Gpu, frames: Sequence[np.ndarray], input_size: tuple[int, int]) -> dict[str, float]:
    room = max(frames[0].nbytes, staging.capacity(input_size))
    (pinned, _), address, stream = gpu.pinned(room), gpu.allocate(room), gpu.stream()
    used = staging.stage(pinned, frames[0], 0.25, input_size)

    def upload(values: np.ndarray) -> None:
        gpu.cuda.memcpy_htod_async(address, values, stream)
        gpu.event().record(stream).synchronize()

    return {
        "rows_mb": used / 1e6,
        "copy_rows_ms": _median_ms(lambda frame: staging.stage(pinned, frame, 0.25, input_size), frames),
        "upload_rows_ms": _median_ms(lambda _: upload(pinned[:used]), frames),
        "upload_frame_ms": _median_ms(lambda frame: upload(pinned[: frame.nbytes]), frames),
    }


def upload_floor(frames: Sequence[np.ndarray], input_size: tuple[int, int]) -> dict[str, float]:
    """Copying the rows that scaling reads into pinned memory, and uploading those or the whole frame."""
    with closing(Gpu()) as gpu:
        return _measure(gpu, frames, input_size)
