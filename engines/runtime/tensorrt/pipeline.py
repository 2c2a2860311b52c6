"""One frame's way through the GPU: an upload, then one graph of letterbox, engine and decode.

Uploads have a stream of their own, and each frame in flight has its own slot, so the next frame goes up while
this one is computed. The graphs share one stream, and so they can share the engine and its buffers.
"""

import logging
import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from engines.runtime.bundle import Bundle
from engines.runtime.cache import CacheEntry
from engines.runtime.head import BOX_BINS, INPUT, LOGITS, Candidates
from engines.runtime.tensorrt import kernels, staging
from engines.runtime.tensorrt.engine import Engine
from engines.runtime.tensorrt.gpu import Gpu
from engines.runtime.tensorrt.stack import CudaError, TensorRT, checked

log = logging.getLogger(__name__)

# One being computed, one waiting behind it, one going up and one being filled.
SLOTS = 4
_BLOCK = 128
# The count comes first in the results, padded to a candidate's alignment.
_CANDIDATES_AT = kernels.CANDIDATE.itemsize


@dataclass(slots=True)
class _Slot:
    staged: np.ndarray
    staged_at: int
    """Where the kernels read it: the GPU's copy, or on a Jetson the same memory."""
    results: np.ndarray
    results_at: int
    upload: tuple[Any, Any]
    """Events before and after the upload."""
    marks: list[Any]
    """Events before, between and after the three stages."""
    done: Any
    graph: Any = None


class Pipeline:
    """Belongs to the thread of its `gpu`, and lives until that closes. Only `buffers` may leave it."""

    def __init__(self, gpu: Gpu, trt: TensorRT, bundle: Bundle) -> None:
        self._gpu, self._driver, self._bundle = gpu, gpu.driver, bundle
        self._size = bundle.manifest.input_size
        self._anchors = bundle.manifest.anchors()
        self.buffers: list[np.ndarray] = []
        """Each slot's pinned memory, for `staging.stage`."""
        self._slots: list[_Slot] = []
        self._kernels: dict[str, Any] = {}
        self._uploads: Any = None
        self._compute: Any = None
        self._cubin = CacheEntry("kernels", kernels.source(), str(gpu.sm), gpu.driver_version)
        gpu.on_close(self._release)
        self._engine = Engine(gpu, trt)

    def load(self, precision: str, cancelled: threading.Event) -> bytes:
        """Make everything ready for the first frame, and give the engine's plan."""
        gpu = self._gpu
        # The kernels come first, so that a missing NVRTC shows before the minutes of an engine's build.
        cubin = self._cubin.get(lambda: kernels.compile_cubin(gpu.sm))
        module = gpu.cuda.module_from_buffer(cubin)
        for name, signature in kernels.SIGNATURES.items():
            self._kernels[name] = module.get_function(name).prepare(signature)
        del module  # Its functions keep it alive. A traceback must not.
        plan = self._engine.load(self._bundle, precision, len(self._anchors), cancelled)
        self._uploads, self._compute = gpu.stream(), gpu.stream()
        self._places_at = gpu.upload(self._anchors)
        self._counter_at = gpu.upload(np.zeros(1, np.int32))
        self._slots = [self._new_slot() for _ in range(SLOTS)]
        self.buffers += [slot.staged for slot in self._slots]

        # TensorRT finishes setting itself up in its first run, with calls that a capture forbids.
        blank = np.zeros((1, 1, 3), np.uint8)
        self.launch(0, staging.stage(self.buffers[0], blank, 1.0, self._size))
        self.collect(0)
        self._capture()
        return plan

    @property
    def cached(self) -> list[CacheEntry]:
        return [self._cubin, *self._engine.cached]

    @property
    def captured(self) -> bool:
        return self._slots[0].graph is not None

    def launch(self, index: int, size: int) -> None:
        """Start on the first `size` bytes of a slot's buffer, without waiting."""
        slot, driver = self._slots[index], self._driver
        if not self._gpu.shares_memory:
            slot.upload[0].record(self._uploads)
            self._gpu.cuda.memcpy_htod_async(slot.staged_at, slot.staged[:size], self._uploads)
            slot.upload[1].record(self._uploads)
            self._compute.wait_for_event(slot.upload[1])
        if slot.graph is None:
            self._enqueue(slot, driver.CUevent_record_flags.CU_EVENT_RECORD_DEFAULT)
        else:
            checked(driver.cuGraphLaunch(slot.graph, self._compute.handle))
        slot.done.record(self._compute)

    def collect(self, index: int) -> Candidates:
        """Wait for a slot's frame. The result shares no memory with the slot."""
        slot = self._slots[index]
        slot.done.synchronize()
        count = slot.results[:4].view(np.int32)[0]
        found = slot.results[_CANDIDATES_AT:].view(kernels.CANDIDATE)[:count]
        order = found["anchor"].argsort()
        preprocess, inference, postprocess = map(self._between, slot.marks, slot.marks[1:])
        if not self._gpu.shares_memory:
            preprocess += slot.upload[0].time_till(slot.upload[1])
        return Candidates(
            found["anchor"][order].astype(np.intp),
            found["xyxy"][order],
            found["score"][order],
            found["class_id"][order].astype(np.intp),
            {"preprocess": preprocess, "inference": inference, "postprocess": postprocess},
        )

    def _between(self, start: Any, end: Any) -> float:
        return checked(self._driver.cuEventElapsedTime(start, end))

    def _new_slot(self) -> _Slot:
        gpu = self._gpu
        staged, staged_at = gpu.pinned(staging.capacity(self._size))
        if not gpu.shares_memory:
            staged_at = gpu.allocate(len(staged))
        results, results_at = gpu.pinned(_CANDIDATES_AT + len(self._anchors) * kernels.CANDIDATE.itemsize)
        upload, marks = (gpu.event(), gpu.event()), [gpu.graph_event() for _ in range(4)]
        return _Slot(staged, staged_at, results, results_at, upload, marks, gpu.event())

    def _capture(self) -> None:
        # Without this flag a captured event only orders the graph's nodes, and cannot be timed.
        timed = self._driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
        try:
            if not self._engine.can_be_captured(self._compute):
                raise CudaError("TensorRT says so")
            graphs = [
                self._gpu.capture(self._compute, partial(self._enqueue, it, timed)) for it in self._slots
            ]
        except (CudaError, self._gpu.cuda.Error) as error:
            log.warning("This engine cannot be a CUDA graph (%s), so it will run more slowly", str(error))
            return
        for slot, graph in zip(self._slots, graphs, strict=True):
            slot.graph = graph

    def _enqueue(self, slot: _Slot, record_flag: Any) -> None:
        tensors, (width, height), anchors = self._engine.addresses, self._size, len(self._anchors)

        def mark(stage: int) -> None:
            event, stream = slot.marks[stage], self._compute.handle
            checked(self._driver.cuEventRecordWithFlags(event, stream, int(record_flag)))

        mark(0)
        taps_at, pixels_at = slot.staged_at + staging.TAPS_AT, slot.staged_at + staging.pixels_at(self._size)
        self._run("letterbox", width * height, taps_at, pixels_at, tensors[INPUT], width, height)
        mark(1)
        self._engine.enqueue(self._compute)
        mark(2)
        sources = tensors[LOGITS], tensors[BOX_BINS], self._places_at, slot.staged_at
        found_at, classes = slot.results_at + _CANDIDATES_AT, self._bundle.manifest.scores_per_anchor
        self._run("decode", anchors, *sources, self._counter_at, found_at, classes, anchors)
        self._run("hand_over", 1, self._counter_at, slot.results_at)
        mark(3)

    def _run(self, kernel: str, threads: int, *arguments: int) -> None:
        grid = (-(-threads // _BLOCK), 1)
        self._kernels[kernel].prepared_async_call(grid, (_BLOCK, 1, 1), self._compute, *arguments)

    def _release(self) -> None:
        self.buffers.clear()
        self._slots, self._kernels = [], {}
        self._uploads = self._compute = None
