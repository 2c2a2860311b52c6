import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from engines import Detector, LeafscoutError
from engines.runtime import backend
from engines.runtime.bundle import Bundle, graph_file


@pytest.fixture(scope="module")
def detector():
    with Detector("strawberry", backend="cpu", conf=0.001) as detector:
        yield detector


@pytest.fixture(scope="module")
def frames():
    probe = np.load(io.BytesIO(Bundle.load("strawberry").files["selftest.npz"]))["frame"]
    return [cv2.resize(np.roll(probe, 31 * step, axis=1), (300 + 7 * step, 241)) for step in range(8)]


def same(a, b):
    return a.labels == b.labels and np.allclose(a.xyxy, b.xyxy, atol=0.5) and a.size == b.size


def test_results_are_sorted_inside_the_frame_and_timed(detector, frames):
    found = detector(frames[0])
    assert len(found) > 1
    assert (np.diff(found.scores) <= 0).all()
    assert (found.xyxy >= 0).all()
    assert (found.xyxy <= found.size * 2).all()
    assert list(found.timing_ms) == ["preprocess", "inference", "postprocess"]
    assert found.as_record("a", 3)["detections"][0]["label"] == found.labels[0]


def test_nothing_found_is_an_empty_result():
    with Detector("strawberry", backend="cpu", conf=0.99) as detector:
        found = detector(np.full((1, 900, 3), 114, np.uint8))
    assert (found.xyxy.shape, found.labels) == ((0, 4), [])


def test_a_stream_gives_every_frame_in_order_even_from_one_reused_buffer(detector, frames):
    def reusing():
        buffer = np.empty((241, 400, 3), np.uint8)
        for frame in frames:
            buffer[:, : frame.shape[1]] = frame
            yield buffer[:, : frame.shape[1]]

    streamed = list(detector.stream(reusing()))
    assert all(same(a, detector(frame)) for a, frame in zip(streamed, frames, strict=True))


def test_a_bad_frame_in_a_stream_loses_none_before_it(detector, frames):
    results = []
    with pytest.raises(LeafscoutError, match="NoneType"):
        results.extend(detector.stream([*frames[:3], None]))
    assert len(results) == 3


def test_threads_may_share_it(detector, frames):
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(detector, frames))
    assert all(map(same, together, detector.stream(frames)))


@pytest.mark.parametrize("frame", [np.zeros((9, 9), "u1"), np.zeros((9, 9, 3)), np.zeros((0, 9, 3), "u1")])
def test_other_arrays_are_refused(detector, frame):
    with pytest.raises(LeafscoutError, match="uint8 BGR"):
        detector(frame)


def test_use_after_close_is_an_error(frames):
    detector = Detector("strawberry", backend="cpu")
    detector.close()
    detector.close()
    with pytest.raises(LeafscoutError, match="closed"):
        detector(frames[0])


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("layer", ["/model.3/conv/Conv", "/cv2.0/cv2.0.1/conv/Conv"])
def test_a_model_with_one_broken_layer_fails_its_self_test(precision, layer):
    bundle = Bundle.load("strawberry")
    graph = onnx.load_from_string(bundle.graph(precision))
    name = next(node for node in graph.graph.node if node.name == layer).input[1]
    broken = next(tensor for tensor in graph.graph.initializer if tensor.name in (name, f"{name}/q"))
    broken.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(broken)[::-1].copy(), broken.name))
    files = {**bundle.files, graph_file(precision): graph.SerializeToString()}
    with pytest.raises(LeafscoutError, match="failed its self-test"):
        Detector(Bundle(bundle.manifest, files), precision, backend="cpu")


def test_a_gpu_is_noticed_even_without_its_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "_DRIVER_FILES", ())
    monkeypatch.setattr(backend, "_PCI_DEVICES", tmp_path)
    assert backend.choose_backend("auto") == "cpu"
    (tmp_path / "0000:01:00.0").mkdir()
    (tmp_path / "0000:01:00.0/vendor").write_text("0x10de\n")
    (tmp_path / "0000:01:00.0/class").write_text("0x030000\n")
    assert backend.choose_backend("auto") == "tensorrt"


def test_a_program_loads_no_torch_leaves_no_telemetry_id_and_exits_without_closing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("CI", raising=False)
    program = (
        "import sys, numpy, engines; d = engines.Detector('strawberry', backend='cpu');"
        "d.submit(numpy.zeros((9, 9, 3), 'u1')); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
    assert not list(tmp_path.iterdir())
