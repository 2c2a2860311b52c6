import json

import cv2
import pytest

from edge.main import main
from edge.mqtt.messages import FrameResult
from tests.engines.texture.leaves import colour_bundle, leaf


def test_severity_and_a_second_opinion_in_json_text_and_pictures(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, share = leaf(14, 38, colour=(30, 80, 160))
    cv2.imwrite("leaf.png", image)
    colour_bundle().save(tmp_path / "first.bundle")
    colour_bundle(("spot", "healthy", "rust")).save(tmp_path / "second.bundle")

    def detect(*options):
        assert main(["detect", "first.bundle", "leaf.png", "--backend", "cpu", *options]) == 0
        return capsys.readouterr().out

    both = "--severity", "--second-opinion", "second.bundle"
    (found,) = FrameResult.model_validate_json(detect("--json", *both)).detections
    assert (found.label, found.second_opinion.label, found.second_opinion.agrees) == ("spot", "rust", False)
    assert found.severity == pytest.approx(share, rel=0.2)
    assert f"severity {found.severity:.0%}; second opinion differs: rust" in detect(*both, "--save", "out")
    assert list(json.loads(detect("--json", "--save", "out"))["detections"][0]) == ["label", "score", "box"]
    assert (cv2.imread("out/leaf.png") != cv2.imread("out/leaf-2.png")).any()
