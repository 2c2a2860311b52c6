import io

import numpy as np
import onnx
import openvino as ov
import pytest

from engines.builder.reference import Reference
from engines.runtime.bundle import Bundle
from engines.runtime.cpu.backend import CpuBackend
from engines.runtime.cpu.lowering import lower
from engines.runtime.cpu.unsigned import to_unsigned
from engines.runtime.head import anchor_table, decode_outputs
from engines.runtime.letterbox import preprocess
from tests.engines.bundles import random_bundle


def probe(bundle):
    return np.load(io.BytesIO(bundle.files["selftest.npz"]))["frame"]


@pytest.mark.parametrize("model", ["strawberry", "cafm-yolov8n"])
def test_boxes_from_windows_are_those_of_the_whole_graph(model):
    bundle = Bundle.load(model) if model == "strawberry" else random_bundle(model)
    size, frame = bundle.manifest.input_size, probe(bundle)
    outputs = Reference(onnx.load_from_string(bundle.graph("fp32")))(preprocess(frame, size))
    table = anchor_table(size, bundle.manifest.strides)
    ranked = np.sort(decode_outputs(*outputs, table, 0).scores)
    backend = CpuBackend(bundle, "fp32")
    for conf in (0, ranked[-31:-29].mean()):
        expected, found = decode_outputs(*outputs, table, conf), backend.infer(frame, conf)
        assert found.anchors.tolist() == expected.anchors.tolist()
        np.testing.assert_allclose(found.xyxy, expected.xyxy, atol=0.2)
        np.testing.assert_allclose(found.scores, expected.scores, rtol=0.01)
    backend.close()


def test_int8_is_closer_to_an_independent_runtime_than_to_fp32():
    """Sixteen-bit saturation, on processors without VNNI, puts it five times further."""
    bundle = Bundle.load("strawberry")
    image = preprocess(probe(bundle), bundle.manifest.input_size)
    fp32, int8 = (Reference(onnx.load_from_string(bundle.graph(p)))(image)[0] for p in ("fp32", "int8"))
    core = ov.Core()
    trunk = core.read_model(lower(bundle.graph("int8"))[0])
    ours = core.compile_model(trunk, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(image)[0]
    assert np.linalg.norm(ours - int8) < np.linalg.norm(fp32 - int8)


def test_every_quantised_convolution_really_runs_in_int8():
    graph, core = Bundle.load("strawberry").graph("int8"), ov.Core()
    kinds = [
        layer.get_rt_info()["runtimePrecision"].astype(str)
        for part in lower(graph)
        for layer in core.compile_model(core.read_model(part), "CPU").get_runtime_model().get_ops()
        if "Convolution" in layer.get_rt_info()["layerType"].astype(str)
    ]
    weights = [it for part in lower(graph) for it in onnx.load_from_string(part).graph.initializer]
    quantised = sum(it.data_type == onnx.TensorProto.INT8 and len(it.dims) == 4 for it in weights)
    assert kinds.count("u8") == quantised > 0.9 * len(kinds)


def test_a_float_graph_is_not_rewritten():
    graph = onnx.load_from_string(Bundle.load("strawberry").graph("fp32"))
    before = [node.SerializeToString() for node in graph.graph.node]
    assert [node.SerializeToString() for node in to_unsigned(graph).graph.node] == before
