"""PyTorch in TensorRT's place, for tests and benchmarks on a GPU that has no TensorRT.

It answers the calls that Leafscout and Ultralytics make of TensorRT 11, so both run unchanged on the real
driver, each with its own CUDA graph. A plan is the ONNX graph itself.
"""

from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx

from calibration.errors import LeafscoutError
from engines.runtime.tensorrt.stack import load_tensorrt

VERSION = "11.0.0+pytorch-stand-in"


def is_needed() -> bool:
    try:
        return load_tensorrt().version == VERSION
    except LeafscoutError:
        return True


class _Logger:
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = range(5)
    Severity = SimpleNamespace(INTERNAL_ERROR=0, ERROR=1, WARNING=2, INFO=3, VERBOSE=4)

    def __init__(self, *_: object) -> None:
        pass


def _builder(_logger: object) -> SimpleNamespace:
    return SimpleNamespace(
        create_network=lambda _flags: bytearray(),
        create_builder_config=lambda: SimpleNamespace(clear_flag=lambda _flag: None),
        build_serialized_network=lambda network, _config: network,
    )


def _parser(network: bytearray, _logger: object) -> SimpleNamespace:
    def parse(graph: bytes) -> bool:
        network[:] = graph
        return True

    return SimpleNamespace(parse=parse)


def _engine(plan: bytes) -> SimpleNamespace:
    from benchmarks.gpu.context import Context  # The kernels' tests run with no torch in the process.

    model = onnx.load_from_string(plan)
    tensors = {
        it.name: (
            tuple(side.dim_value for side in it.type.tensor_type.shape.dim),
            np.dtype(onnx.helper.tensor_dtype_to_np_dtype(it.type.tensor_type.elem_type)),
        )
        for it in (*model.graph.input, *model.graph.output)
    }
    return SimpleNamespace(
        num_io_tensors=len(tensors),
        get_tensor_name=list(tensors).__getitem__,
        get_tensor_shape=lambda name: tensors[name][0],
        get_tensor_profile_shape=lambda name, _profile: [tensors[name][0]] * 3,
        get_tensor_dtype=lambda name: tensors[name][1],
        get_tensor_mode=lambda name: "input" if name == model.graph.input[0].name else "output",
        create_execution_context=lambda: Context(model, tensors),
    )


class _Module:
    __version__, __spec__ = VERSION, ModuleSpec("tensorrt", None, origin=__file__)
    ILogger = Logger = _Logger
    IProgressMonitor = type("IProgressMonitor", (), {})
    Builder, OnnxParser, nptype = staticmethod(_builder), staticmethod(_parser), np.dtype
    BuilderFlag = SimpleNamespace(TF32=0)
    DataType = SimpleNamespace(UINT8=np.dtype(np.uint8), FLOAT=np.dtype(np.float32))
    NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=0)
    ProfilingVerbosity = SimpleNamespace(DETAILED=0)
    TensorIOMode = SimpleNamespace(INPUT="input")

    def Runtime(self, _logger: object) -> SimpleNamespace:
        return SimpleNamespace(deserialize_cuda_engine=_engine)


def modules() -> dict[str, Any]:
    """What to put in `sys.modules`: nothing where TensorRT is installed."""
    return {"tensorrt": _Module()} if is_needed() else {}
