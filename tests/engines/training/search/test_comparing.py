import numpy as np
import pytest
from optuna.trial import TrialState
from scipy import stats

from calibration.errors import LeafscoutError
from engines.training.search.ledger import open_ledger
from engines.training.search.matrix import Matrix, entries
from engines.training.search.measure import roc
from engines.training.search.statistics import correlations, paired_tests, spread
from engines.training.search.worker import OutOfMemory, Worker
from tests.engines.training.search import toy


def test_the_ablation_is_a_matrix():
    found = entries(["strawberry-short"], {}, {"p2": ["no", "yes"], "cafm": ["false", "true"]})
    assert [(it.recipe.p2, it.recipe.cafm) for it in found] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert found[1].cell(2) == "strawberry-short_p2=false_cafm=true/seed-2"


def test_a_key_multiplies_only_the_models_that_it_changes():
    found = entries(["tomato-c47"], {}, {"model": ["yolov3", "yolov9"], "size": ["s", "m"]})
    assert [it.name.removeprefix("tomato-c47 model=") for it in found] == [
        "yolov3",
        "yolov9 size=s",
        "yolov9 size=m",
    ]
    assert len(entries(["tomato-lddta", "tomato-texture"], {}, {"dropout": ["0", "0.0", "0.5"]})) == 3


@pytest.mark.parametrize(
    ("names", "fixed", "axes", "message"),
    [
        (["tomato-c47", "tomato-lddta"], {}, {}, "no score in common"),
        (["tomato-lddta"], {"seed": "1"}, {}, "--seeds"),
        (["tomato-lddta"], {"lr": "0.1"}, {"lr": ["0.2"]}, "both set and varied"),
        (["tomato-lddta"], {}, {"optimizer": ["SGD", "Lion"]}, "optimizer"),
        (["tomato-lddta"], {}, {"weights": ["a/best.pt", "b/best.pt"]}, "Two different entries"),
        (["tomato-lddta"], {}, dict.fromkeys(("lr", "batch", "epochs"), range(10)), "1000 entries"),
    ],
)
def test_a_bad_matrix_is_refused(names, fixed, axes, message):
    with pytest.raises(LeafscoutError, match=message):
        entries(names, fixed, axes)


def test_a_later_command_adds_seeds_and_retries_failures_once(tmp_path):
    trained = []

    def train(recipe, out, on_epoch):
        trained.append((recipe.batch, recipe.seed))
        if recipe.batch == 512:
            raise OutOfMemory("It ran out of memory")
        return toy.train(recipe, out, on_epoch)

    for seeds in ([0], [0, 1]):
        with open_ledger(None, tmp_path, "compare") as ledger:
            found = entries(["tomato-lddta"], {"epochs": "1"}, {"batch": ["8", "512"]})
            Worker(ledger, matrix := Matrix(found, seeds, ledger.trials), train, tmp_path).work()
            states = [trial.state for trial in matrix.latest(ledger.trials).values()]
    assert trained == [(8, 0), (512, 0), (512, 0), (8, 1), (512, 1)]
    assert states == [TrialState.COMPLETE, TrialState.FAIL] * 2


def test_t_tests_pair_by_seed_and_allow_for_their_number():
    a, b = {0: 0.98, 1: 0.95, 2: 0.97}, {2: 0.955, 0: 0.96, 1: 0.94, 7: 0.1}
    shifted = {seed: value - 0.01 for seed, value in a.items()}
    first, level, last = paired_tests({"a": a, "b": b, "shifted": shifted, "alone": {0: 0.5}})
    expected = stats.ttest_rel([0.98, 0.95, 0.97], [0.96, 0.94, 0.955])
    assert (first["t"], first["p"], first["holm"]) == pytest.approx((*expected, 3 * expected.pvalue))
    assert (level["difference"], level["p"]) == (pytest.approx(0.01), None)
    assert last["holm"] == pytest.approx(2 * last["p"])


def test_the_deviation_is_the_samples():
    assert spread([1, 2, 3]) == {"mean": 2, "deviation": 1}
    assert spread([1]) == {"mean": 1, "deviation": None}


def test_correlations_take_words_and_leave_out_constants():
    found = correlations(
        {"optimizer": ["SGD", "Adam", "SGD"], "batch": [8, 8, 8], "fitness": [0.9, 0.1, 0.9]}
    )
    assert found["names"] == ["optimizer Adam", "optimizer SGD", "fitness"]
    assert found["matrix"][2] == [-1, 1, 1]


def test_roc():
    truth = np.array([True, False, True, False])
    curve = roc(truth, np.array([0.9, 0.8, 0.7, 0.1]))
    assert (curve["auc"], curve["recalls"][0], curve["recalls"][70], curve["recalls"][71]) == (
        0.75,
        0.5,
        0.5,
        1,
    )
    assert roc(np.zeros(4, bool), np.zeros(4)) is None
