import numpy as np
import onnx
import pytest
import torch

from engines.builder.activations import Activations
from engines.builder.export import export
from engines.builder.options import BuildOptions
from engines.builder.overflow import fp32_nodes
from engines.builder.quantise import Quantiser
from engines.builder.reference import Reference
from engines.builder.sensitivity import most_sensitive_first
from engines.runtime.graph import MOVES_VALUES, Wiring
from engines.runtime.head import anchor_table, decode_outputs
from tests.engines.bundles import noise, random_bundle, random_model

SIZE = (160, 96)


def graph_of(architecture, precision):
    return onnx.load_from_string(random_bundle(architecture).graph(precision))


@pytest.mark.parametrize("architecture", ["yolo11n", "yolo11m", "yolov8n", "yolov8n-p2", "cafm-yolov8s"])
def test_the_float_graph_decodes_to_what_torch_gives(architecture, monkeypatch):
    # An untrained network magnifies the rounding, under which a small fault could then hide.
    monkeypatch.setattr("engines.builder.export._shorten_weights", lambda graph: None)
    model, image = random_model(architecture), noise(SIZE)[0]
    with torch.no_grad():
        expected = model(torch.from_numpy(image[..., ::-1].copy()).permute(0, 3, 1, 2) / 255)[0][0].T.numpy()
    table = anchor_table(SIZE, model.stride.tolist())
    found = decode_outputs(*Reference(export(model, SIZE))(image), table, 0)
    corners, ends = found.xyxy[:, :2], found.xyxy[:, 2:]
    np.testing.assert_allclose(np.hstack([(corners + ends) / 2, ends - corners]), expected[:, :4], atol=0.1)
    np.testing.assert_allclose(found.scores, expected[:, 4:].max(axis=1), rtol=0.01)


def test_a_cafm_yolov8n_bundle_is_under_15_mb(tmp_path):
    random_bundle("cafm-yolov8n").save(tmp_path / "m")
    assert (tmp_path / "m").stat().st_size < 15e6


@pytest.mark.parametrize("architecture", ["yolo11n", "cafm-yolov8n"])
def test_q_and_dq_stand_where_tensorrt_fuses_them(architecture):
    graph = graph_of(architecture, "int8")
    onnx.checker.check_model(graph, full_check=True)
    wiring = Wiring(graph)
    shared = 0
    for node in (node for node in wiring.nodes if node.op_type == "QuantizeLinear"):
        source = wiring.producer[node.input[0]]
        assert wiring.value(node.input[1]) > 0
        assert wiring.value(node.input[2]) == 0
        assert source.op_type != "Sigmoid"
        assert "Sigmoid" not in [reader.op_type for reader in wiring.consumers[node.input[0]]]
        if source.op_type in MOVES_VALUES | {"Add"}:
            feeders = [wiring.producer[name] for name in source.input if name in wiring.producer]
            assert {feeder.op_type for feeder in feeders} == {"DequantizeLinear"}
        if source.op_type in MOVES_VALUES:
            assert {float(wiring.value(it.input[1])) for it in feeders} == {
                float(wiring.value(node.input[1]))
            }
            shared += 1
    assert shared > 10
    floats = [it for it in wiring.nodes if it.op_type == "Conv" and it.input[1] in wiring.constants]
    assert len(floats) == 2 * len(random_bundle(architecture).manifest.strides)


def test_cafms_normalisation_stays_fp32_and_plain_yolo_needs_none():
    kept = random_bundle("cafm-yolov8n").manifest.fp32_nodes
    kinds = [node.op_type for node in graph_of("cafm-yolov8n", "int8").graph.node if node.name in kept]
    assert sorted(kinds) == sorted(["Pow", "ReduceSum", "Add", "Sqrt", "Div"] * 2)
    assert random_bundle("yolo11n").manifest.fp32_nodes == []


def test_a_layer_that_would_overflow_fp16_is_found_and_not_quantised():
    model = random_model("yolov8n")
    model.model[0].bn.weight.data *= 1e5
    model.model[1].conv.weight.data /= 1e5
    graph = export(model, SIZE)
    activations = Activations(graph, noise(SIZE))
    kept = fp32_nodes(graph, activations.peaks)
    assert {name.split("/")[1] for name in kept} == {"model.0", "model.1"}
    assert not set(kept) & set(Quantiser(graph, activations, kept).layers)


def test_the_layer_with_a_spoilt_scale_ranks_as_the_most_sensitive():
    graph, images = graph_of("yolov8n", "fp32"), noise(SIZE, 1)
    quantiser = Quantiser(graph, Activations(graph, images), [])
    victim = next(node for node in graph.graph.node if node.name == "/model.3/conv/Conv")
    quantiser.scales[victim.input[0]] = quantiser.scales[victim.input[0]] * 64
    assert most_sensitive_first(quantiser, images, anchor_table(SIZE, [8, 16, 32]))[0] == victim.name


@pytest.mark.parametrize(
    ("imgsz", "frame", "expected"),
    [
        (None, None, (320, 320)),
        (640, (1920, 1080), (640, 384)),
        (640, (1080, 1920), (384, 640)),
        (640, (4000, 3000), (640, 480)),
        (500, (9000, 2), (512, 32)),
    ],
)
def test_the_input_takes_the_frames_shape(imgsz, frame, expected):
    assert BuildOptions("m", imgsz=imgsz, frame=frame).input_size(320, 32) == expected


def test_only_what_the_class_branch_reads_is_never_clipped():
    graph = graph_of("yolo11n", "fp32")
    activations = Activations(graph, noise(SIZE))
    activations.peaks = {name: 3 * peak for name, peak in activations.peaks.items()}  # A rare large value.
    scales = Quantiser(graph, activations, []).scales
    whole = {name for name, scale in scales.items() if scale * 127 > 0.99 * activations.peaks[name]}
    read = {node.input[0] for node in graph.graph.node if node.op_type == "Conv" and "/cv3." in node.name}
    assert whole >= read & set(scales) != set()
    assert not any("/cv2." in name or name.startswith("/model.0/act") for name in whole)
