"""Running a bundle on the processor: one frame over all cores, or a stream with a frame on each."""

import ctypes
import io
import os
import queue
import threading
import time
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openvino as ov

from calibration.errors import LeafscoutError
from engines.runtime.bundle import Bundle
from engines.runtime.cache import CacheEntry
from engines.runtime.cpu.windows import WINDOW, cover
from engines.runtime.head import BINS, Candidates, decode, passing_anchors
from engines.runtime.letterbox import preprocess

MAX_STREAMS = 8
# Left alone, OpenVINO computes in bfloat16 or FP16 where it can, and pins threads to cores that other
# detectors and the video decoder need too.
_SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
# OpenVINO's binding sets up its use of NumPy at the first call, and deadlocks if two threads make that call.
_ = ov.Tensor(np.zeros(1, np.uint8), shared_memory=True).data


class _Branch:
    """One level's box branch."""

    def __init__(self, model: ov.CompiledModel) -> None:
        self._request = model.create_infer_request()
        self._window = self._request.get_input_tensor().data
        self._result = self._request.get_output_tensor().data

    def fill(self, bins: np.ndarray, features: np.ndarray, cells: np.ndarray) -> None:
        _, height, width, _ = features.shape
        rows, columns = np.divmod(cells, width)
        for top, left, served in cover(rows, columns, height, width):
            self._window[:] = features[:, top : top + WINDOW, left : left + WINDOW]
            self._request.infer(share_outputs=True)
            bins[served] = self._result[0, rows[served] - top, columns[served] - left]


class _Lane:
    """One frame's way through the trunk and the box branches. One thread uses it at a time."""

    def __init__(self, trunk: ov.CompiledModel, branches: list[ov.CompiledModel], table: np.ndarray) -> None:
        self._table = table
        self._trunk = trunk.create_infer_request()
        self._branches = [_Branch(branch) for branch in branches]

    def run(self, image: np.ndarray, conf: float, preprocess_ms: float) -> Candidates:
        started = time.perf_counter()
        logits, *levels = self._trunk.infer(image, share_inputs=True, share_outputs=True).to_tuple()
        anchors = passing_anchors(logits[0], conf)
        bins = np.zeros((len(anchors), 4 * BINS), np.float32)
        first = 0
        for branch, features in zip(self._branches, levels, strict=True):
            _, height, width, _ = features.shape
            begin, end = anchors.searchsorted((first, first + height * width))
            if end > begin:
                branch.fill(bins[begin:end], features, anchors[begin:end] - first)
            first += height * width
        inferred = time.perf_counter()
        found = decode(anchors, logits[0], bins, self._table)
        found.timing_ms.update(
            preprocess=preprocess_ms,
            inference=(inferred - started) * 1e3,
            postprocess=(time.perf_counter() - inferred) * 1e3,
        )
        return found


class CpuBackend:
    name = "cpu"

    def __init__(self, bundle: Bundle, precision: str) -> None:
        self._core = ov.Core()
        self._input_size = bundle.manifest.input_size
        self._table = bundle.manifest.anchors()
        self._cores = len(os.sched_getaffinity(0))
        streams = min(self._cores, MAX_STREAMS)
        self.depth = streams + 1
        processor = self._core.get_property("CPU", "FULL_DEVICE_NAME").strip()
        arithmetic = ", which computes FP16 in FP32" if precision == "fp16" else ""
        self.description = f"the CPU ({processor}, OpenVINO {ov.__version__.split('-')[0]}{arithmetic})"
        graph = bundle.graph(precision)
        self._cache = CacheEntry(
            f"openvino-{precision}",
            graph,
            ov.__version__,
            processor,
            str(self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")),
            *(source.read_bytes() for source in sorted(Path(__file__).parent.glob("*.py"))),
        )
        self._graph = graph
        trunk, *self._branches = self._load(streams)
        self._lanes: queue.SimpleQueue[_Lane] = queue.SimpleQueue()
        for _ in range(streams):
            self._lanes.put(_Lane(trunk, self._branches, self._table))
        self._workers = ThreadPoolExecutor(streams, thread_name_prefix="infer")
        self._solo: _Lane | None = None
        self._solo_lock = threading.Lock()

    def infer(self, frame: np.ndarray, conf: float) -> Candidates:
        image, preprocess_ms = self._preprocess(frame)
        with self._solo_lock:
            if self._solo is None:
                self._solo = _Lane(self._load(1, parts=1)[0], self._branches, self._table)
            return self._solo.run(image, conf, preprocess_ms)

    def submit(self, frame: np.ndarray, conf: float) -> Future[Candidates]:
        image, preprocess_ms = self._preprocess(frame)
        return self._workers.submit(self._on_a_free_lane, image, conf, preprocess_ms)

    def discard_cache(self) -> None:
        self._cache.discard()

    def close(self) -> None:
        self._workers.shutdown()

    def _preprocess(self, frame: np.ndarray) -> tuple[np.ndarray, float]:
        started = time.perf_counter()
        image = preprocess(frame, self._input_size)
        return image, (time.perf_counter() - started) * 1e3

    def _on_a_free_lane(self, image: np.ndarray, conf: float, preprocess_ms: float) -> Candidates:
        lane = self._lanes.get()
        try:
            return lane.run(image, conf, preprocess_ms)
        finally:
            self._lanes.put(lane)

    def _load(self, streams: int, parts: int | None = None) -> list[ov.CompiledModel]:
        settings = {**_SETTINGS, "NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": self._cores}
        with zipfile.ZipFile(io.BytesIO(self._cache.get(self._compile))) as blobs:
            models = [
                self._core.import_model(blobs.read(it), "CPU", settings) for it in blobs.namelist()[:parts]
            ]
        # Loading leaves tens of MiB freed, which glibc would keep for threads that never ask again.
        ctypes.CDLL(None).malloc_trim(0)
        return models

    def _compile(self) -> bytes:
        # Imported here, since a start from the cache can do without ONNX.
        from engines.runtime.cpu.lowering import lower

        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as blobs:
            try:
                for index, part in enumerate(lower(self._graph)):
                    compiled = self._core.compile_model(self._core.read_model(part), "CPU", _SETTINGS)
                    blobs.writestr(str(index), compiled.export_model().getvalue())
            except Exception as error:
                raise LeafscoutError(f"the bundle's graph does not compile for the CPU: {error}") from error
        return packed.getvalue()
