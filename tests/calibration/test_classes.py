import numpy as np
import pytest
from sklearn import metrics

from calibration.classes import score_classes


def test_the_figures_are_scikit_learns_over_the_classes_that_have_images():
    random = np.random.default_rng(0)
    true = random.integers(4, size=200)
    probabilities = random.dirichlet(np.ones(5), 200) + 0.3 * np.eye(5)[true]
    scores, said = score_classes(true, probabilities, "abcde"), probabilities.argmax(axis=1)
    means = metrics.precision_recall_fscore_support(true, said, labels=range(4), average="macro")[:3]
    assert (scores.precision, scores.recall, scores.f1) == pytest.approx(means)
    assert scores.accuracy == pytest.approx(metrics.accuracy_score(true, said))
    assert (scores.confusion == metrics.confusion_matrix(true, said)).all()


def test_a_right_answer_under_its_threshold_is_accurate_but_not_found():
    scores = score_classes([0, 0, 1], [[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]], "ab", [0.7, 0.8])
    assert scores.accuracy == 1
    assert [it.found.tolist() for it in scores.classes] == [[True, False], [True]]
