"""The stand-in's execution context: a network that PyTorch runs on the caller's own GPU memory."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch

from benchmarks.gpu.network import Network
from engines.runtime.tensorrt.stack import checked, load_driver


class Context:
    """PyTorch captures the network once, so that its allocator holds the memory for as long as this lives.

    That graph is then launched, or becomes a node of the graph that the caller is capturing.
    """

    def __init__(self, model: onnx.ModelProto, tensors: dict[str, tuple[tuple[int, ...], np.dtype]]) -> None:
        torch.backends.cudnn.allow_tf32 = False
        self._network, self._tensors = Network(model, "cuda"), tensors
        torch.cuda.current_stream().synchronize()
        self._bound: dict[str, Any] = {}
        self._graph: Any = None
        self._driver = load_driver()

    def set_tensor_address(self, name: str, address: int) -> bool:
        shape, dtype = self._tensors[name]
        interface = {"shape": shape, "typestr": dtype.str, "data": (address, False), "version": 2}
        self._bound[name] = torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=interface), device="cuda"
        )
        return True

    def get_tensor_shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name][0]

    def execute_async_v3(self, stream: int) -> bool:
        driver = self._driver
        self._graph = self._graph or self._capture()
        if not int(checked(driver.cuStreamIsCapturing(stream))):
            checked(driver.cuGraphLaunch(self._graph.raw_cuda_graph_exec(), stream))
            return True
        _, _, _, parent, after, *_, count = driver.cuStreamGetCaptureInfo(stream)
        node = checked(driver.cuGraphAddChildGraphNode(parent, after, count, self._graph.raw_cuda_graph()))
        replace = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        checked(driver.cuStreamUpdateCaptureDependencies(stream, [node], None, 1, int(replace)))
        return True

    def _compute(self) -> None:
        image, *outputs = (self._bound[name] for name in self._tensors)
        with torch.inference_mode():
            for output, values in zip(outputs, self._network(image), strict=True):
                output.copy_(values)

    def _capture(self) -> Any:
        graph, stream = torch.cuda.CUDAGraph(keep_graph=True), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            self._compute()
            stream.synchronize()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._compute()
            finally:
                graph.capture_end()
            graph.instantiate()
            stream.synchronize()
        return graph
