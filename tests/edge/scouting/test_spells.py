"""A classifier as the main model: its one box is the whole frame."""

import pytest

from edge.frame import Frame
from edge.scouting.scout import Scout
from edge.scouting.settings import ScoutingSettings
from engines.runtime.manifest import Manifest
from tests.edge.scouting.field import LABELS, MANIFEST, SIZE, detections, ground

CLASSIFIER = Manifest(
    name="whole", task="classify", labels=list(LABELS), input_size=(32, 32), precisions=["fp32"]
)
GROUND = ground()
WIDTH = SIZE[0]


def alerts(verdicts, step=0, scout=None, finish=True):
    """The label and frame of each alert, for a verdict on each frame of a camera at 10 fps."""
    scout, findings = scout or Scout(ScoutingSettings(), CLASSIFIER, False), []
    for index, label in enumerate(verdicts):
        look = scout.look(Frame(GROUND[: SIZE[1], index * step :][:, :WIDTH], index, 0.0, index / 10))
        if look.infer:
            findings += scout.see(look, detections(((0, 0, *SIZE), label, 0.9)))
    findings += scout.finish() if finish else []
    assert all(finding.xyxy == (0, 0, *SIZE) for finding in findings)
    return [(finding.label, finding.frame.index) for finding in findings]


@pytest.mark.parametrize(
    ("spells", "expected"),
    [
        ({"healthy": 60}, []),
        ({"rust": 100}, ["rust"]),
        ({"healthy": 100, "rust": 25}, ["rust"]),
        ({"rust": 30, "blight": 30}, ["rust", "blight"]),
        ({"rust": 30, "healthy": 10, "rust ": 30}, ["rust"]),
        ({"rust": 30, "healthy": 40, "rust ": 30}, ["rust", "rust"]),
        ({"healthy": 20, "rust": 5, "healthy ": 30}, []),
    ],
)
def test_a_still_camera_alerts_once_for_each_spell(spells, expected):
    verdicts = [label.strip() for label, frames in spells.items() for _ in range(frames)]
    assert [label for label, _ in alerts(verdicts)] == expected


def test_a_moving_camera_alerts_for_each_diseased_plant():
    plant = WIDTH // 32
    found = alerts((["healthy"] * plant + ["rust"] * plant) * 2 + ["healthy"] * plant, step=32)
    assert [(label, frame // plant) for label, frame in found] == [("rust", 1), ("rust", 3)]


def test_a_row_that_is_diseased_throughout_alerts_as_the_view_is_renewed():
    assert len(alerts(["rust"] * 100, step=32)) == 4


def test_a_classifier_may_be_deployed_over_a_detector():
    scout = Scout(ScoutingSettings(), MANIFEST, False)
    assert not alerts(["rust"] * 4, scout=scout, finish=False)
    assert [finding.label for finding in scout.retune(ScoutingSettings(), CLASSIFIER)] == ["rust"]
    assert [label for label, _ in alerts(["healthy"] * 100 + ["blight"] * 25, scout=scout)] == ["blight"]
