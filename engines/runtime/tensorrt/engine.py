"""A TensorRT engine on the GPU, from the cache where possible, with its input and outputs."""

import json
import logging
import math
import threading
from functools import cache
from typing import Any

import numpy as np

from calibration.errors import LeafscoutError
from engines.runtime.bundle import Bundle
from engines.runtime.cache import CacheEntry
from engines.runtime.head import BINS, BOX_BINS, INPUT, LOGITS
from engines.runtime.tensorrt.gpu import Gpu
from engines.runtime.tensorrt.plan import LOWERING_VERSION, build_plan, logger, take_errors
from engines.runtime.tensorrt.stack import CudaError, TensorRT

log = logging.getLogger(__name__)


class Engine:
    """Lives until its `gpu` closes."""

    def __init__(self, gpu: Gpu, trt: TensorRT) -> None:
        self._gpu, self._trt = gpu, trt
        self.cached: list[CacheEntry] = []
        self.addresses: dict[str, int] = {}
        self._runtime: Any = None
        self._engine: Any = None
        self._kernel_cache: Any = None
        self._config: Any = None
        self._context: Any = None
        gpu.on_close(self._release)

    def load(self, bundle: Bundle, precision: str, anchors: int, cancelled: threading.Event) -> bytes:
        """Make the engine ready to run, and give its plan."""
        gpu, trt = self._gpu, self._trt
        lowering = json.dumps([LOWERING_VERSION, precision, bundle.manifest.fp32_nodes])
        made_from = (bundle.graph(precision), lowering, str(trt), gpu.name, str(gpu.sm))
        entry = CacheEntry(f"{trt.flavour}-{precision}", *made_from)
        self.cached.append(entry)
        self._runtime = trt.api.Runtime(logger(trt))
        build = cache(lambda: build_plan(bundle, precision, trt, gpu.sm, cancelled))
        plan = entry.get(build)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None and not build.cache_info().currsize:
            log.warning("%s no longer loads (%s): building it again", entry.path, take_errors(trt))
            entry.discard()
            entry.get(build)
            plan = build()  # Not the entry's, which is still the old one if the cache is read-only.
            self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise LeafscoutError(f"{trt} cannot load the engine that it has built: {take_errors(trt)}")

        if trt.is_rtx:
            self._start_rtx(CacheEntry(f"{trt.flavour}-kernels", plan, gpu.name, gpu.driver_version))
        else:
            self._start(self._engine.create_execution_context())
        self._bind(bundle, anchors)
        return plan

    def _start(self, context: Any) -> None:
        if context is None:
            raise LeafscoutError(
                f"{self._trt} cannot start the engine ({take_errors(self._trt)}): free the GPU's memory"
            )
        self._context = context

    def _start_rtx(self, entry: CacheEntry) -> None:
        """TensorRT-RTX compiles its kernels when a context is made, unless it is given the last ones."""
        self.cached.append(entry)
        self._config = self._engine.create_runtime_config()
        self._kernel_cache = self._config.create_runtime_cache()

        def start() -> None:
            self._config.set_runtime_cache(self._kernel_cache)
            self._start(self._engine.create_execution_context(self._config))

        def compile_kernels() -> bytes:
            start()
            stored = self._kernel_cache.serialize()
            return b"" if stored is None else bytes(stored)

        stored = entry.get(compile_kernels)
        if self._context is None:
            if not (stored and self._kernel_cache.deserialize(stored)):
                entry.discard()
            start()

    def _bind(self, bundle: Bundle, anchors: int) -> None:
        types, manifest = self._trt.api.DataType, bundle.manifest
        expected = {
            INPUT: ((1, *manifest.input_size[::-1], 3), types.UINT8, np.uint8),
            LOGITS: ((1, manifest.scores_per_anchor, anchors), types.FLOAT, np.float32),
            BOX_BINS: ((1, 4 * BINS, anchors), types.FLOAT, np.float32),
        }
        if manifest.task == "classify":
            # It has no boxes, so the decode kernel reads zeros for them.
            self.addresses[BOX_BINS] = self._gpu.upload(np.zeros(expected.pop(BOX_BINS)[0], np.float32))
        # The kernels trust these sizes, and a GPU has no bounds checks.
        engine = self._engine
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        actual = {
            name: (tuple(engine.get_tensor_shape(name)), engine.get_tensor_dtype(name)) for name in names
        }
        if actual != {name: spec[:2] for name, spec in expected.items()}:
            shapes = ", ".join(f"{name} {shape}" for name, (shape, _) in actual.items())
            raise LeafscoutError(
                f"the graph of {bundle.model_id} ({shapes}) does not match its manifest: "
                "make the bundle again with `leafscout build`"
            )
        for name, (shape, _, dtype) in expected.items():
            self.addresses[name] = self._gpu.allocate(math.prod(shape) * np.dtype(dtype).itemsize)
            if not self._context.set_tensor_address(name, self.addresses[name]):
                raise CudaError(take_errors(self._trt))

    def can_be_captured(self, stream: Any) -> bool:
        return not self._trt.is_rtx or self._context.is_stream_capturable(stream.handle)

    def enqueue(self, stream: Any) -> None:
        if not self._context.execute_async_v3(stream.handle):
            raise CudaError(take_errors(self._trt))

    def _release(self) -> None:
        # TensorRT frees an object with its last reference, and each needs those after it to be alive.
        self._context = None
        self._config = None
        self._kernel_cache = None
        self._engine = None
        self._runtime = None
