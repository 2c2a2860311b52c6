"""The TensorRT back end, as its callers' threads see it."""

import threading
import time
import weakref
from concurrent.futures import Future, wait
from queue import SimpleQueue

import numpy as np

from calibration.errors import LeafscoutError
from engines.runtime.bundle import Bundle
from engines.runtime.head import Candidates
from engines.runtime.tensorrt import staging
from engines.runtime.tensorrt.copiers import Copiers
from engines.runtime.tensorrt.pipeline import SLOTS
from engines.runtime.tensorrt.worker import Job, Worker


class TensorRTBackend:
    """A caller copies its frame straight into pinned memory, with no CUDA call. The worker does the rest.

    With `keep_plan`, `plan` holds the engine's bytes, for writing to `plan_name`.
    """

    name = "tensorrt"
    depth = SLOTS - 1

    def __init__(self, bundle: Bundle, precision: str, *, keep_plan: bool = False) -> None:
        self._input_size = bundle.manifest.input_size
        self._threads = _Threads(Worker(bundle, precision, keep_plan))
        # This also runs at exit, before Python kills daemon threads. PyCUDA would abort the process then.
        self._stop = weakref.finalize(self, self._threads.stop)
        try:
            self._loaded = loaded = self._threads.worker.loaded.result()
        except BaseException:
            self._stop()
            raise
        self.description, self.plan_name, self.plan = loaded.description, loaded.plan_name, loaded.plan
        self._latest: list[Job | None] = [None] * SLOTS
        self._next_slot = 0

    def infer(self, frame: np.ndarray, conf: float) -> Candidates:
        return self._start(frame, conf, None).result()

    def submit(self, frame: np.ndarray, conf: float) -> Future[Candidates]:
        result: Future[Candidates] = Future()
        result.set_running_or_notify_cancel()
        self._start(frame, conf, result)
        return result

    def discard_cache(self) -> None:
        for entry in self._loaded.cached:
            entry.discard()

    def close(self) -> None:
        self._stop()

    def _start(self, frame: np.ndarray, conf: float, result: Future[Candidates] | None) -> Future[Candidates]:
        threads = self._threads
        with threads.turn:
            if threads.stopped:
                raise LeafscoutError("this Detector is closed")
            slot = self._next_slot
            if (previous := self._latest[slot]) and not previous.result.done():
                wait([previous.result])
            started = time.perf_counter()
            # A failed job is answered at once, though the GPU may still be reading its slot.
            buffer, copy = self._loaded.buffers[slot], threads.copiers.take_rows
            size = 0 if threads.worker.failure else staging.stage(buffer, frame, conf, self._input_size, copy)
            job = Job(slot, size, (time.perf_counter() - started) * 1e3)
            threads.worker.jobs.put(job)
            self._latest[slot], self._next_slot = job, (slot + 1) % SLOTS
            if result is not None:
                threads.deliveries.put((job.result, result))
        return job.result


class _Threads:
    """The worker, and a second thread that completes the callers' futures.

    Their callbacks, NMS among them, thus never hold up the GPU, and may themselves submit or close.
    """

    def __init__(self, worker: Worker) -> None:
        self.worker, self.copiers = worker, Copiers()
        # Held while a frame is copied in, so that pinned memory is never freed under a caller.
        self.turn = threading.Lock()
        self.stopped = False
        self.deliveries: SimpleQueue[tuple[Future[Candidates], Future[Candidates]] | None] = SimpleQueue()
        self._courier = threading.Thread(target=self._deliver, name="tensorrt-results", daemon=True)
        self._courier.start()
        worker.start()

    def _deliver(self) -> None:
        while delivery := self.deliveries.get():
            source, result = delivery
            if error := source.exception():
                result.set_exception(error)
            else:
                result.set_result(source.result())
            # A future's callbacks refer to the detector, which could then never be collected.
            del delivery, source, result

    def stop(self) -> None:
        """Frames that were accepted still get their results."""
        self.worker.cancelled.set()
        with self.turn:
            self.stopped = True
            self.copiers.close()
            self.worker.jobs.put(None)
            self.deliveries.put(None)
        # The garbage collector may call this on any thread, even on a worker that holds the set-up lock.
        if not isinstance(threading.current_thread(), Worker):
            self.worker.join()
            if threading.current_thread() is not self._courier:
                self._courier.join()
