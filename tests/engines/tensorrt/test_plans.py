"""Real engines, from TensorRT-RTX, which builds without a GPU."""

import logging
import re
import threading

import numpy as np
import onnx
import pytest

from engines import Detector, LeafscoutError
from engines.builder.reference import Reference
from engines.runtime.tensorrt import plan
from engines.runtime.tensorrt.lowering import lower
from engines.runtime.tensorrt.stack import load_rtx
from tests.engines.bundles import noise, random_bundle, random_classifier_bundle
from tests.engines.tensorrt import tiny

ARCHITECTURES = ["yolo11n", "yolo11m", "cafm-yolov8s"]
CONVOLUTION = re.compile(r"LayerType: (?:correlation|runtime_fusion|gemm), Inputs: .*?Datatype: (\w+)")


def convolution_types(bundle, precision, caplog):
    """The type in which the engine feeds each of the graph's convolutions, from TensorRT's layer listing."""
    with caplog.at_level(logging.DEBUG, plan.__name__):
        assert len(plan.build_plan(bundle, precision, load_rtx(), 86)) > 1 << 20
    assert not [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    (listing,) = [message for message in caplog.messages if message.startswith("TensorRT: Layers:")]
    fed = {}
    for layer in listing.split("\n"):
        if found := CONVOLUTION.search(layer):
            fed |= dict.fromkeys(re.findall(r"\[ONNX Layer: (.+?)\]", layer), found[1])
    graph = onnx.load_from_string(bundle.graph(precision)).graph
    return [fed.get(node.name) for node in graph.node if node.op_type == "Conv"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_over_nine_tenths_of_the_convolutions_become_int8(architecture, caplog):
    types = convolution_types(random_bundle(architecture), "int8", caplog)
    assert types.count("Int8") > 0.9 * len(types)
    assert set(types) == {"Int8", "Half"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_convolution_becomes_fp16(architecture, caplog):
    assert set(convolution_types(random_bundle(architecture), "fp16", caplog)) == {"Half"}


@pytest.mark.parametrize("architecture", ["yolo11n", "cafm-yolov8s"])
def test_the_fp16_graph_computes_what_the_float_one_does(architecture):
    bundle = random_bundle(architecture)
    image = noise(bundle.manifest.input_size)[0]
    graphs = lower(bundle, "fp16", weakly_typed=False).graph, bundle.graph("fp32")
    for got, wanted in zip(*(Reference(onnx.load_from_string(it))(image) for it in graphs), strict=True):
        assert np.abs(got - wanted).mean() < 0.02 * wanted.std()


def test_held_nodes_are_found_in_the_real_parsers_layers(bundle):
    trt = load_rtx()
    builder = trt.api.Builder(plan.logger(trt))
    network = builder.create_network(0)
    parser = trt.api.OnnxParser(network, plan.logger(trt))
    assert parser.parse(lower(bundle, "int8", weakly_typed=True).graph)
    held = {re.sub(r"_\d+$", "", layer.name) for layer in plan.layers_of(network, tiny.FP32_NODES)}
    assert held == {*tiny.FP32_NODES, "tiny", "ONNXTRT_Broadcast"}


def test_a_build_can_be_cancelled(bundle):
    cancelled = threading.Event()
    cancelled.set()
    with pytest.raises(LeafscoutError, match="cannot build"):
        plan.build_plan(bundle, "fp16", load_rtx(), 86, cancelled)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_whole_networks_pass_their_self_test_on_hardware(hardware, name, precision):
    with Detector(random_bundle(name), precision, backend="tensorrt") as detector:
        assert "no CUDA graph" not in detector.description


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("name", ["lddta", "mobilenetv2_100"])
def test_classifiers_pass_their_self_test_on_hardware(hardware, name, precision):
    with Detector(random_classifier_bundle(name), precision, backend="tensorrt", conf=0) as detector:
        found = detector(tiny.picture(1))
    assert "no CUDA graph" not in detector.description
    assert found.class_ids.tolist() == [found.probabilities.argmax()]
    assert found.probabilities.sum() == pytest.approx(1)
