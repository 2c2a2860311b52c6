import numpy as np
import onnx
import openvino as ov
import pytest
from onnx import numpy_helper
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

from engines.builder.reference import Reference
from engines.runtime.bundle import Bundle
from engines.runtime.cpu.silu import with_quick_silu
from engines.runtime.cpu.unsigned import to_unsigned
from engines.runtime.cpu.upsampling import with_late_upsampling
from engines.runtime.letterbox import preprocess
from tests.engines.cpu.test_backend import probe


def layer(activation, step):
    """A convolution that changes nothing, then the activation's nodes from x to y, then Q/DQ."""
    constants = {"one": np.ones((1, 1, 1, 1), np.float32), "step": np.float32(step), "zero": np.int8(0)}
    constants |= {"low": np.float32(0), "six": np.float32(6)}
    nodes = [
        make_node("Conv", ["image", "one"], ["x"]),
        *activation,
        make_node("QuantizeLinear", ["y", "step", "zero"], ["q"]),
        make_node("DequantizeLinear", ["q", "step", "zero"], ["out"]),
    ]
    ends = [[make_tensor_value_info(it, onnx.TensorProto.FLOAT, [1, 1, 1, 60001])] for it in ("image", "out")]
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    return make_model(make_graph(nodes, "layer", *ends, tensors), opset_imports=[make_opsetid("", 19)])


SILU = [make_node("Sigmoid", ["x"], ["gate"]), make_node("Mul", ["x", "gate"], ["y"])]


def kinds(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("step", [0.001, 0.021, 0.05, 0.114, 0.3, 4])
def test_the_quick_silu_adds_at_most_its_stated_error_to_rounding(step):
    model = with_quick_silu(to_unsigned(layer(SILU, step)))
    assert ("Sigmoid" in kinds(model)) == (step == 0.001)
    x = np.sinh(np.linspace(-6.5, 6.5, 60001)).reshape(1, 1, 1, -1)
    core = ov.Core()
    compiled = core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    expected = np.clip(x / (1 + np.exp(-x)), -128 * step, 127 * step)
    assert np.abs(compiled(x.astype(np.float32))[0] - expected).max() < step / 2 + 0.006


@pytest.mark.parametrize(
    ("activation", "zero_point"),
    [
        (SILU, 6),
        ([make_node("Relu", ["x"], ["y"])], 0),
        ([make_node("Clip", ["x", "low", "six"], ["y"])], 0),
        ([make_node("Tanh", ["x"], ["y"])], 128),
    ],
)
def test_the_zero_point_is_as_low_as_the_activation_allows(activation, zero_point):
    constants = to_unsigned(layer(activation, 0.05)).graph.initializer
    assert [numpy_helper.to_array(it) for it in constants if it.name == "zero"] == [zero_point]


def test_convolving_before_upsampling_gives_the_same_sums():
    bundle = Bundle.load("strawberry")
    image = preprocess(probe(bundle), bundle.manifest.input_size)
    before = to_unsigned(onnx.load_from_string(bundle.graph("int8")))
    after = with_late_upsampling(before)
    sums = [it.output[0] for it in after.graph.node if it.op_type == "Add" and it.input[0].endswith("/fine")]
    assert len(sums) >= 4
    # Only the first, since float rounding there may flip an INT8 level further on.
    found, expected = (Reference(model, sums[:2])(image) for model in (after, before))
    np.testing.assert_allclose(found, expected, atol=1e-4)
