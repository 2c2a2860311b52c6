import subprocess
import sys
from collections import Counter

import psycopg
import pytest
from optuna.trial import TrialState

from calibration.errors import LeafscoutError
from engines.training.search import worker
from engines.training.search.ledger import open_ledger
from tests.conftest import ROOT
from tests.edge.broker import wait_for
from tests.engines.training.search import toy
from tests.engines.training.search.conftest import PASSWORD


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request):
    return request.getfixturevalue("postgresql") if request.param == "postgresql" else None


@pytest.fixture
def start_worker(tmp_path):
    workers = []

    def start(url):
        workers.append(subprocess.Popen([sys.executable, "-m", toy.__name__, tmp_path, url or ""], cwd=ROOT))
        return workers[-1]

    (tmp_path / "started").touch()
    yield start
    for process in workers:
        process.kill()
        process.wait()


def starts(out):
    return [line.split() for line in (out / "started").read_text().splitlines()]


def results(trials):
    return [(trial.user_attrs["settings"], trial.state, trial.value) for trial in trials]


def test_workers_share_a_study_and_carry_on_the_trial_of_one_that_is_killed(url, tmp_path, start_worker):
    for held in (0, 8):
        (tmp_path / f"hold-trial-{held}").touch()
    workers = {str(process.pid): process for process in (start_worker(url), start_worker(url))}
    # One has the first trial, so the other does the rest of the first factor, and has to wait.
    wait_for(lambda: len(starts(tmp_path)) == 4)
    assert sorted(Counter(pid for _, pid in starts(tmp_path)).values()) == [1, 3]
    (tmp_path / "hold-trial-0").unlink()
    wait_for(lambda: len(starts(tmp_path)) == 18)
    workers.pop(dict(starts(tmp_path))["trial-8"]).kill()
    wait_for(lambda: len(starts(tmp_path)) == 19)
    (tmp_path / "hold-trial-8").unlink()
    assert [process.wait(120) for process in workers.values()] == [0]

    assert sorted(name for name, _ in starts(tmp_path)) == sorted(f"trial-{n}" for n in (*range(18), 8))
    alone = toy.search(tmp_path / "alone", toy.PLAN)
    assert results(toy.search(tmp_path, toy.PLAN, url, train=None)) == results(alone)


def test_a_trial_that_dies_every_time_is_given_up_but_an_interrupted_one_is_not(tmp_path):
    def stopped_by(error):
        def train(recipe, out, on_epoch):
            if recipe.batch == 8:
                raise error
            return toy.train(recipe, out, on_epoch)

        return train

    plan = toy.plan({"batch": "8,24"})
    # SystemExit passes every handler, as a kill does.
    for error in [KeyboardInterrupt, LeafscoutError] * 2 + [SystemExit] * worker.MAX_KILLS:
        with pytest.raises(error):
            toy.search(tmp_path, plan, train=stopped_by(error))
    states = [trial.state for trial in toy.search(tmp_path, plan)]
    assert states == [TrialState.COMPLETE, TrialState.FAIL, TrialState.COMPLETE]


def test_a_worker_that_loses_the_database_records_nothing_and_resumes(postgresql, tmp_path):
    def cut_off(recipe, out, on_epoch):
        with psycopg.connect(postgresql, autocommit=True) as connection:
            others = "FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"
            connection.execute(f"SELECT pg_terminate_backend(pid, 60000) {others}")
        return toy.train(recipe, out, on_epoch)

    plan = toy.plan({"batch": "8"})
    with pytest.raises(LeafscoutError, match="run the same command again"):
        toy.search(tmp_path, plan, postgresql, cut_off)
    with open_ledger(postgresql, tmp_path, "toy") as ledger:
        assert [(it.state, it.intermediate_values) for it in ledger.trials] == [(TrialState.RUNNING, {})]
    assert [trial.state for trial in toy.search(tmp_path, plan, postgresql)] == [TrialState.COMPLETE] * 2


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("postgresql://scout:hunter2@{server}/postgres", "password authentication failed"),
        ("postgres://scout@{server}/postgres?password=hunter2", "password authentication failed"),
        ("postgresql://scout:x@hunter2@{server}/postgres", "%40"),
        ("postgresql://scout:hunter2", "not a URL"),
        ("scout:hunter2@{server}", "not a URL"),
        ("mysql://scout:hunter2@{server}/db", "must be postgresql"),
    ],
)
def test_no_message_holds_the_password(form, message, postgresql_server, tmp_path):
    with pytest.raises(LeafscoutError, match=message) as caught:
        toy.search(tmp_path, toy.PLAN, form.format(server=f"127.0.0.1:{postgresql_server}"))
    assert "hunter2" not in str(caught.value)


def test_the_password_may_come_from_the_environment(postgresql, tmp_path, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert (
        len(toy.search(tmp_path, toy.plan({"batch": "8"}), f"postgresql://scout@{postgresql.split('@')[1]}"))
        == 2
    )


def test_any_folder_can_hold_the_study_and_a_damaged_one_is_left_alone(tmp_path):
    out = tmp_path / "100% ? #é"
    toy.search(out, toy.plan({"batch": "8"}))
    assert (out / "study.db").stat().st_size
    (out / "study.db").write_text("notes" * 100)
    with pytest.raises(LeafscoutError, match=r"study\.db: file is not a database"):
        toy.search(out, toy.PLAN)
    assert (out / "study.db").read_text() == "notes" * 100
