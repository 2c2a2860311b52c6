"""The second opinion and severity, through the real daemon and a real broker."""

import threading

import cv2
import numpy as np
import pytest

from benchmarks.daemon_rig import running, spot_daemon
from calibration.errors import LeafscoutError
from edge import doctor, pipeline
from edge.adviser import Adviser
from edge.config import load_config
from edge.daemon import Daemon
from edge.model import read_models
from engines.runtime.opinion import SecondOpinion
from tests.edge.daemon.test_daemon import camera, status_once, two_spots, video
from tests.engines.texture.leaves import colour_bundle, leaf


@pytest.fixture
def colours(tmp_path):
    colour_bundle(("Angular Leafspot", "healthy", "rust")).save(tmp_path / "colours.bundle")
    return str(tmp_path / "colours.bundle")


def test_an_opinion_that_differs_goes_out_with_its_alert(tmp_path, broker, seen, colours, monkeypatch):
    monkeypatch.setattr(pipeline, "FILE_OPINION_S", 60)
    daemon, _ = spot_daemon(tmp_path, broker.url, {"left": video()}, second_opinion=colours)
    assert daemon.run() == 0
    seen.wait("alerts", 3)
    for alert in seen.json("alerts"):
        opinion = alert["second_opinion"]
        assert (alert["label"], opinion["label"], opinion["agrees"]) == ("Angular Leafspot", "rust", False)
        assert opinion["model"].startswith("colours@") and alert["severity"] is None
    status = daemon.status().models["model"].second_opinion
    assert (status.given, status.missed, status.problem) == (3, 0, None)


@pytest.mark.parametrize("fault", ["fails", "gives no answer", "does not load"])
def test_a_fault_costs_no_alert_and_shows_in_health(tmp_path, broker, seen, colours, monkeypatch, fault):
    mended, on_box = threading.Event(), SecondOpinion.on_box

    def faulty(*args, **_):
        if fault == "gives no answer":
            mended.wait()
        if not mended.is_set():
            raise RuntimeError("out of memory")
        return on_box(*args)

    loads = fault != "does not load"
    monkeypatch.setattr("edge.adviser." + ("SecondOpinion.on_box" if loads else "Detector"), faulty)
    daemon, _ = spot_daemon(tmp_path, broker.url, {"left": camera(step=30)}, second_opinion=colours)
    with running(daemon):
        try:
            seen.wait("alerts", 2)
            assert [alert["second_opinion"] for alert in seen.json("alerts")[:2]] == [None, None]
            status = status_once(seen, lambda status: status.state == "degraded" and fault in status.problem)
            assert "second opinion" in status.problem
            assert daemon.status().models["model"].second_opinion.missed >= 2
        finally:
            mended.set()
        if loads:
            status_once(seen, lambda it: it.state == "healthy" and it.models["model"].second_opinion.given)


def test_a_classifier_on_photos_alerts_on_disease_alone_with_its_severity(tmp_path, broker, seen, colours):
    (photos := tmp_path / "photos").mkdir()
    sick, share = leaf(14, 38, colour=(30, 80, 160))
    cv2.imwrite(str(photos / "a.png"), leaf()[0])
    cv2.imwrite(str(photos / "b.png"), sick)
    cv2.imwrite(str(photos / "c.png"), np.full_like(sick, (0, 0, 30)))
    flags = {"broker": broker.url, "device_id": "rig", "state_dir": tmp_path / "state", "severity": True}
    cameras = {"bench": {"source": str(photos), "tiling": "on"}}
    daemon = Daemon(load_config(None, {**flags, "model": colours, "cameras": cameras}, {}))
    assert daemon.run() == 0 and daemon.cameras[0].alerts == 1
    seen.wait("alerts", 1)
    (alert,) = seen.json("alerts")
    assert (alert["label"], alert["box"], alert["source"][-5:]) == ("rust", [0, 0, 256, 256], "b.png")
    assert alert["severity"] == pytest.approx(share, rel=0.2)


def test_a_models_own_opinion_wins_and_a_wrong_one_stops_the_start(tmp_path, colours):
    file = tmp_path / "site.toml"
    file.write_text(
        'second_opinion = "strawberry"\n[models.a]\nbundle = "strawberry"\nsecond_opinion = "colours.bundle"'
    )
    adviser = read_models(load_config(file, {}, {}))["a"].adviser
    assert "colours@" in doctor._opinion(adviser)
    with pytest.raises(LeafscoutError, match="second_opinion: strawberry is a detector"):
        read_models(load_config(None, {"second_opinion": "strawberry"}, {}))


def test_an_alert_does_not_wait_for_the_next_ones_opinion(tmp_path, broker, seen, colours, monkeypatch):
    sent_before = []

    def ask(*_):
        sent_before.append(daemon.cameras[0].alerts)

    monkeypatch.setattr(Adviser, "ask", ask)
    daemon, _ = spot_daemon(tmp_path, broker.url, {"left": two_spots(tmp_path)}, second_opinion=colours)
    assert (daemon.run(), sent_before) == (0, [0, 1])
