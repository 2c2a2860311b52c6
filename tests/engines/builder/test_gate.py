from pathlib import Path

import numpy as np

from calibration.dataset import Sample
from calibration.scoring import Prediction, score
from engines.builder.gate import faults
from engines.runtime.evaluate import Measurement

BOX = np.array([[0.1, 0.1, 0.5, 0.5]], np.float32)


def measure(common, rare):
    """One object to a photo, found with these scores."""
    class_ids = [np.array([0])] * len(common) + [np.array([1])] * len(rare)
    samples = [Sample(Path("x.jpg"), BOX, ids) for ids in class_ids]
    predictions = [
        Prediction(BOX, np.array([value]), ids)
        for value, ids in zip([*common, *rare], class_ids, strict=True)
    ]
    return Measurement(predictions, score(samples, predictions, ["common", "rare"], [0.25, 0.25]))


def test_a_rare_class_may_lose_an_object_at_the_threshold():
    assert faults(measure([0.9] * 100, [0.9, 0.9, 0.26]), measure([0.9] * 100, [0.9, 0.9, 0.24]), 1) == []


def test_a_class_that_sinks_below_its_threshold_is_named_though_map_holds():
    (fault,) = faults(measure([0.9] * 100, [0.3] * 8), measure([0.9] * 100, [0.2] * 8), 1)
    assert fault.startswith("rare: recall at 0.25 fell from 1.00 to 0.00")


def test_halved_scores_fail_even_where_they_stay_above_the_threshold():
    (fault,) = faults(measure([0.9] * 100, [0.9]), measure([0.45] * 100, [0.45]), 1)
    assert "0.90 to 0.45" in fault
