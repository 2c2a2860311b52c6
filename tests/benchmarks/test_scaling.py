import json

import onnx
import pytest

from benchmarks import arithmetic, scaling
from benchmarks.process import LEAFSCOUT, Cost, time_process
from engines.runtime.bundle import Bundle
from engines.runtime.cpu.shapes import shapes
from tests.conftest import needs


@pytest.mark.parametrize(("last_s", "status"), [(20, 0), (21, 1)])
def test_scaling_fails_if_time_outgrows_the_input(shared, tmp_path, monkeypatch, capsys, last_s, status):
    needs("mosquitto")
    seconds = iter([2, 5, 3, last_s])
    monkeypatch.setattr(scaling, "SIZES", {"480p": (64, 48), "4K": (128, 96), "12 MP": (320, 96)})
    monkeypatch.setattr(scaling, "time_process", lambda _: Cost(0, next(seconds), 1, 1))
    data = ["--data", str(shared / "data/strawberry"), "--keep", str(tmp_path)]
    assert (
        scaling.main(["strawberry", "--weights", "-", *data, "--photos", "2", "--commands", "eval"]) == status
    )
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [it["input_growth"] for it in lines] == [1, 10, 4, 10]
    assert len(list((tmp_path / "20-photos-480p/images").rglob("*.jpg"))) == 20


def test_a_process_is_measured_and_its_failure_is_shown():
    cost = time_process([LEAFSCOUT, "run", "--help"])
    assert min(cost.seconds, cost.cpu_seconds, cost.mib) > 0
    with pytest.raises(SystemExit, match="invalid choice"):
        time_process([LEAFSCOUT, "nothing"])


def test_the_counted_work_is_the_graphs_less_the_box_branches():
    graph = Bundle.load("strawberry").graph("fp32")
    model = onnx.load_from_string(graph)
    shape_of, weights = shapes(model), {it.name: it for it in model.graph.initializer}
    expected = 0
    for node in model.graph.node:
        if node.op_type == "Conv" and "/cv2." not in node.name:
            height, width = shape_of[node.output[0]][2:]
            expected += height * width * onnx.numpy_helper.to_array(weights[node.input[1]]).size
    assert arithmetic.multiply_adds(graph) == expected
