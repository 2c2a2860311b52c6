import numpy as np
import pytest

from engines import Detections, Detector, LeafscoutError
from engines.runtime.bundle import Bundle
from engines.runtime.opinion import SecondOpinion, require_classifier, same_class, warn_if_unrelated
from tests.engines.texture.leaves import colour_bundle

CLASSES = ["Tomato___Early_blight", "Tomato___Leaf_Mold", "Tomato___Target_Spot", "Tomato___healthy"]


@pytest.mark.parametrize(
    ("label", "same"),
    [
        ("Tomato Early blight leaf", CLASSES[0]),
        ("EarlyBlight", CLASSES[0]),
        ("Tomato mold leaf", CLASSES[1]),
        ("Healthy", CLASSES[3]),
        ("Potato early blight", None),
        ("Gray Mold", None),
        ("Leaf Spot", None),
    ],
)
def test_labels_are_matched_by_their_words(label, same):
    assert same_class(label, CLASSES) == same


def test_each_box_is_judged_on_its_own_pixels_whatever_the_threshold():
    frame = np.zeros((100, 200, 3), np.uint8)
    frame[:, :100, 2] = frame[:, 100:, 1] = 200
    xyxy = np.array([[10, 10, 90, 90], [110, 0, 200, 100], [199.8, 99.7, 200, 100]], np.float32)
    found = Detections(xyxy, np.ones(3, np.float32), np.array([0, 0, 1]), ("Leaf Spot", "rust"), (200, 100))
    with Detector(colour_bundle(), backend="cpu", conf=1) as classifier:
        ask = SecondOpinion(classifier)
        said = [(opinion.label, opinion.agrees) for opinion in ask(frame, found)]
        assert said == [("spot", True), ("healthy", False), ("healthy", None)]
        assert ask(frame, found.select(np.zeros(3, bool))) == []


def test_a_classifier_for_another_crop_is_named(caplog):
    warn_if_unrelated(Bundle.load("strawberry"), colour_bundle())
    assert not caplog.text
    warn_if_unrelated(Bundle.load("strawberry"), colour_bundle(CLASSES[:3]))
    assert "colours has none of strawberry's labels" in caplog.text


def test_a_detector_gives_no_second_opinion():
    with pytest.raises(LeafscoutError, match="strawberry is a detector"):
        require_classifier(Bundle.load("strawberry"))


def test_a_classifier_that_overflows_does_not_pass_for_one_that_sees_nothing(monkeypatch):
    monkeypatch.setattr("engines.runtime.selftest.check", lambda *_: None)
    with Detector(colour_bundle(gain=1.5e36), backend="cpu") as classifier:
        assert classifier(np.full((32, 32, 3), (9, 0, 0), np.uint8)).probabilities is not None
        with pytest.raises(LeafscoutError, match="colours overflowed"):
            classifier(np.full((32, 32, 3), 255, np.uint8))
