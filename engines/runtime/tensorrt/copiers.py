"""Copying a large frame's rows on several cores, since one core cannot fill the memory's bandwidth."""

import os
import threading
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

MAX_CORES = 4
# A smaller share is copied in less time than a thread takes to wake.
MIN_SHARE_BYTES = 1 << 20


def take_rows(frame: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    # In its default mode `take` writes to a temporary first.
    frame.take(rows, axis=0, out=out, mode="clip")


class Copiers:
    """For one caller at a time, who copies a share too. Threads start when a frame first needs them."""

    def __init__(self) -> None:
        self._cores = min(MAX_CORES, len(os.sched_getaffinity(0)))
        self._threads: list[threading.Thread] = []
        self._shares: SimpleQueue[Any] = SimpleQueue()

    def take_rows(self, frame: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
        count = max(1, min(self._cores, round(out.nbytes / MIN_SHARE_BYTES)))
        while len(self._threads) < count - 1:
            thread = threading.Thread(target=self._serve, name="tensorrt-copier", daemon=True)
            thread.start()
            self._threads.append(thread)
        parts = [slice(len(rows) * at // count, len(rows) * (at + 1) // count) for at in range(count)]
        own, *others = (partial(take_rows, frame, rows[part], out[part]) for part in parts)
        outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        for share in others:
            self._shares.put((share, outcomes))
        try:
            own()
        finally:
            errors = [outcomes.get() for _ in others]
        if error := next(filter(None, errors), None):
            raise error

    def _serve(self) -> None:
        while job := self._shares.get():
            share, outcomes = job
            try:
                outcomes.put(share())
            except Exception as error:
                outcomes.put(error)
            del job, share  # The frame is the caller's to free.

    def close(self) -> None:
        threads, self._threads = self._threads, []
        for _ in threads:
            self._shares.put(None)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join()
