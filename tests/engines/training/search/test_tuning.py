from argparse import ArgumentTypeError

import pytest
from optuna.trial import TrialState

from calibration.errors import LeafscoutError
from engines.training.recipe import find_recipe, load_recipe
from engines.training.search import space, tune_page
from engines.training.search.settings import assignment
from engines.training.search.tuning import best_of, paper_fitness
from tests.engines.training.search import toy


def settings(trials):
    return [trial.user_attrs["settings"] for trial in trials]


def test_fitness_is_the_papers():
    assert paper_fitness({"precision": 0.9919, "recall": 0.99348, "map50": 0.99262}) == pytest.approx(
        0.99268, abs=1e-5
    )


def test_each_factor_starts_from_the_best_so_far_and_so_do_the_samples(tmp_path):
    plan = toy.plan({"batch": "8,24,32", "lr": "1e-3,0.01,1"}, {"momentum": "0.8..0.99"}, samples=3)
    trials = toy.search(tmp_path, plan)
    # A batch of 32 and a rate of 0.01 are the recipe's own, and are not trained again.
    assert settings(trials[:5]) == [
        {},
        {"batch": 8},
        {"batch": 24},
        {"batch": 24, "lr": 0.001},
        {"batch": 24, "lr": 1},
    ]
    assert (trials[4].state, trials[4].user_attrs["cause"]) == (
        TrialState.FAIL,
        "Training diverged in epoch 1",
    )
    assert [(it["batch"], it["lr"]) for it in settings(trials[5:])] == [(24, 0.001)] * 3
    assert best_of(trials).number == 3


def test_more_trials_extend_a_search_as_if_asked_for_at_first(tmp_path):
    plans = [toy.plan(ranges=space.PAPER_SPACE, samples=samples) for samples in (2, 6)]
    toy.search(tmp_path / "twice", plans[0])
    drawn = settings(toy.search(tmp_path / "twice", plans[1]))
    assert drawn == settings(toy.search(tmp_path / "once", plans[1]))
    assert len({it["lr"] for it in drawn[1:]}) == 6
    assert all(1e-4 <= it["lr"] <= 1e-2 and it["batch"] in (24, 80, 96, 128) for it in drawn[1:])


def test_a_small_space_is_used_up_without_a_repeat(tmp_path):
    trials = toy.search(tmp_path, toy.plan(ranges={"batch": "8,16,32"}, samples=50))
    assert sorted(it.get("batch", 32) for it in settings(trials)) == [8, 16, 32]


def test_tpe_closes_in_and_prunes(tmp_path):
    plan = toy.plan(ranges={"lr": "1e-7..1:log"}, sampler="tpe", samples=20)
    trials = toy.search(tmp_path, plan)
    pruned = [trial for trial in trials if trial.state == TrialState.PRUNED]
    assert pruned and all(trial.last_step < 4 for trial in pruned)
    # A random draw lands this close two times in seven.
    assert sum(1e-4 < it["lr"] < 1e-2 for it in settings(trials[-10:])) >= 6
    report = tune_page.summarise(plan, trials, {})
    assert report["correlation"]["names"][0] == "log lr"
    assert report["correlation"]["trials"] == sum(it.state == TrialState.COMPLETE for it in trials[1:])


def test_a_setting_with_no_effect_is_skipped():
    detector, skipped = load_recipe(find_recipe("tomato-c47")), set()
    factors = space.factors(detector, {}, skipped)
    assert list(factors) == ["batch", "optimizer", "lr", "weight_decay", "momentum", "epochs"]
    assert (len(factors["optimizer"]), factors["epochs"]) == (6, list(range(100, 401, 50)))
    assert not space.space(detector, {"teacher_weight": "1..9"}, skipped)
    assert skipped == {"dropout", "teacher_weight"}
    assert space.factors(toy.RECIPE, {}, set())["optimizer"] == ["SGD", "Adam", "AdamW", "NAdam"]


def test_a_setting_may_be_spelt_as_its_flag_but_not_with_a_decimal_comma():
    assert assignment("Weight-Decay = 0,0.001") == ("weight_decay", "0,0.001")
    with pytest.raises(ArgumentTypeError, match="decimal comma"):
        assignment("weight_decay=0,001")


def test_a_range_keeps_to_what_the_key_takes():
    sides = space.space(load_recipe(find_recipe("tomato-c47")), {"imgsz": "640 .. 320"}, set())["imgsz"]
    assert (sides.low, sides.high, sides.step) == (320, 640, 32)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lr": "0..1"}, "lr 0 does not fit"),
        ({"lr": "0,001..0,01"}, "does not fit"),
        ({"lr": "1e-4..1e-2:lin"}, "does not fit"),
        ({"weight_decay": "0..0.1:log"}, "Leave out :log"),
        ({"optimizer": "SGD..Adam"}, "not a number"),
        ({"batch": ","}, "lists no values"),
        ({"seed": "1,2"}, "cannot vary seed"),
    ],
)
def test_a_bad_space_is_refused(given, message):
    with pytest.raises(LeafscoutError, match=message):
        space.space(toy.RECIPE, given, set())
