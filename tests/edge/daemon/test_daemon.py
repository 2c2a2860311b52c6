"""The real daemon and a real broker, with a detector of drawn spots."""

import threading
import time
import urllib.request
from datetime import datetime, timedelta, timezone
from functools import partial
from itertools import count

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.daemon_rig import SPOT_SPACING, Row, running, spot_daemon
from calibration.errors import LeafscoutError
from edge import clock, sight
from edge import daemon as daemon_module
from edge.frame import Frame
from edge.scouting.finding import Finding
from edge.sources import FileSource, LiveSource
from edge.status import Status
from tests.edge.broker import free_port, wait_for
from tests.edge.mqtt.test_outbox import files_limited_to

ROW = Row()
EVERY_FRAME = {"skip_frames": False}
PATIENT = {"wait_s": 10, "min_inferences_per_s": 1000}
"""A spot in a still view is seen again and again, but is not yet alerted."""


def video(spots=3, step=10, error=None):
    def frames():
        for index in range((spots - 1) * SPOT_SPACING // step + 1):
            yield Frame(ROW.view(index * step, index), index, time.monotonic(), index / 30)
        if error:
            raise error

    return FileSource("row.mp4", frames(), 30)


def two_spots(folder):
    image = np.hstack([ROW.view(0)] * 2)
    return FileSource("photo", [Frame(image, 0, time.monotonic(), 0, folder / "a.jpg")])


def camera(step=0):
    return LiveSource("camera", partial(ROW.pictures, step))


class Unpluggable:
    def __init__(self):
        self.plugged, self.picture = True, None
        self.source = LiveSource("usb", self.connect, repeat_s=0.5, retry_s=0.02)

    def connect(self):
        for picture in ROW.pictures(0):
            if not self.plugged:
                raise LeafscoutError("unplugged")
            yield picture if self.picture is None else self.picture.copy


def status_once(seen, condition):
    """The next status that meets the condition."""
    first = max(0, len(seen.on("status")) - 1)
    statuses = lambda: map(Status.model_validate_json, seen.payloads("status")[first:])  # noqa: E731
    return wait_for(lambda: next(filter(condition, statuses()), None))


def test_a_file_gives_the_same_alerts_however_fast_the_detector_is(tmp_path, broker, seen):
    for delay_s, depth in ((0, 1), (0.005, 5)):
        daemon, detector = spot_daemon(tmp_path, broker.url, {"left": video()}, delay_s)
        detector.depth = depth
        assert daemon.run() == 0
        assert daemon.cameras[0].frames == 81 > daemon.cameras[0].inferences
    wait_for(lambda: seen.payloads("availability").count(b"stopped") == 2)
    alerts = seen.json("alerts")
    assert [alert["seq"] for alert in alerts] == [1, 2, 3, 4, 5, 6]
    found = [(alert["camera"], alert["source"], alert["frame"], alert["box"]) for alert in alerts]
    assert found[:3] == found[3:] and found[0][:2] == ("left", "row.mp4")
    assert {message.topic.rpartition("/")[2] for message in seen.on("images")} == {it["id"] for it in alerts}
    result = seen.json("detections")[0]
    assert (result["device"], result["camera"], result["model"]) == ("rig", "left", alerts[0]["model"])
    assert set(result["timing_ms"]) == {"preprocess", "inference", "postprocess"}
    assert seen.json("status")[-1]["state"] == "stopped"


def test_with_the_broker_away_a_file_ends_well_and_says_what_waits(tmp_path, broker, monkeypatch, caplog):
    monkeypatch.setattr(daemon_module, "BROKER_AWAY_S", 0.2)
    broker.kill()
    assert spot_daemon(tmp_path, broker.url, {"left": video()})[0].run() == 0
    assert "3 alerts wait on disk" in caplog.text


def test_a_cut_file_gives_its_alerts_and_then_fails(tmp_path, broker, seen, caplog):
    source = video(error=LeafscoutError("row.mp4 is cut short"))
    assert spot_daemon(tmp_path, broker.url, {"left": source})[0].run() == 1
    assert len(seen.wait("alerts", 3)) == 3
    assert "left: row.mp4 is cut short" in caplog.text
    status_once(seen, lambda status: status.cameras["left"].state == "unreadable")


def test_faults_are_told_apart_and_never_healthy(tmp_path, broker, seen, monkeypatch):
    monkeypatch.setattr(sight, "PERSIST_S", 0.2)
    monkeypatch.setattr(sight, "CHECK_S", 0.05)
    usb = Unpluggable()
    with running(spot_daemon(tmp_path, broker.url, {"usb": usb.source})[0]):
        for state, picture in (
            ("black", np.zeros_like(ROW.view(0))),
            ("frozen", ROW.view(0)),
            ("missing", None),
        ):
            status_once(seen, lambda status: status.state == "healthy")
            usb.plugged, usb.picture = picture is not None, picture
            status = status_once(seen, lambda status, state=state: status.cameras["usb"].state == state)
            assert status.state == "blind" and status.problem.startswith("usb: ")
            usb.plugged, usb.picture = True, None
        assert status_once(seen, lambda status: status.state == "healthy").cameras["usb"].reconnects >= 1
    for status in seen.json("status"):
        assert status["state"] != "healthy" or status["cameras"]["usb"]["state"] == "ok"


def test_what_a_model_sees_in_a_blank_picture_raises_no_alert(tmp_path, broker, seen, caplog):
    red = np.full_like(ROW.view(0), (0, 0, 255))
    frames = [Frame(red, index, time.monotonic(), index / 30) for index in range(10)]
    frames += [Frame(image, 10, time.monotonic(), 1, tmp_path / "a.jpg") for image in (red, ROW.view(0))]
    daemon, detector = spot_daemon(tmp_path, broker.url, {"left": FileSource("blank", frames)})
    assert len(detector.submit(red).result()) == 1
    assert daemon.run() == 0
    assert daemon.cameras[0].alerts == 1 and seen.wait("alerts") and seen.json("alerts")[0]["box"][0] == 200
    assert caplog.text.count("a.jpg is black or blank") == 1


def test_a_lesion_at_the_edge_of_a_bare_picture_still_alerts(tmp_path, broker):
    image = np.full_like(ROW.view(0), 128)
    image[2:22, 2:22] = (0, 0, 255)
    frames = [Frame(image, 0, time.monotonic(), 0, tmp_path / "a.jpg")]
    daemon, _ = spot_daemon(tmp_path, broker.url, {"left": FileSource("bare", frames)})
    assert (daemon.run(), daemon.cameras[0].alerts) == (0, 1)


def test_all_of_a_frames_alerts_arrive_before_a_picture_is_made(tmp_path, broker, seen, monkeypatch):
    def photo(finding):
        seen.wait("alerts", 2, timeout_s=20)
        return b"%d" % finding.xyxy[0]

    monkeypatch.setattr(Finding, "photo", photo)
    daemon, _ = spot_daemon(tmp_path, broker.url, {"left": two_spots(tmp_path)})
    assert daemon.run() == 0
    pictures = {message.topic.split("/")[-1]: message.payload for message in seen.wait("images", 2)}
    assert pictures == {alert["id"]: b"%d" % alert["box"][0] for alert in seen.json("alerts")}


def test_alerts_that_reach_neither_disk_nor_broker_fail_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(daemon_module, "BROKER_AWAY_S", 0)
    frames = [Frame(ROW.view(0), 0, time.monotonic(), 0, tmp_path / "a.jpg")]
    url = f"mqtt://127.0.0.1:{free_port()}"
    daemon, _ = spot_daemon(tmp_path, url, {"left": FileSource("photo", frames)})
    with files_limited_to(0):
        status = daemon.run()
    assert (status, daemon.cameras[0].alerts) == (1, 1)


def test_a_lost_camera_gives_up_its_findings_and_leaves_the_other_alone(tmp_path, broker, seen):
    usb = Unpluggable()
    daemon, _ = spot_daemon(tmp_path, broker.url, {"usb": usb.source, "good": camera()}, scouting=PATIENT)
    with running(daemon):
        wait_for(lambda: daemon.cameras and daemon.cameras[0].inferences > 3)
        usb.plugged = False
        status = status_once(seen, lambda status: status.state == "degraded")
        assert (status.cameras["usb"].state, status.cameras["good"].state) == ("missing", "ok")
        wait_for(lambda: any(alert["camera"] == "usb" for alert in seen.json("alerts")))
        wait_for(lambda: daemon.cameras[1].inferences > status.cameras["good"].inferences + 5)


def test_stopping_sends_the_findings_that_were_waiting(tmp_path, broker, seen):
    daemon, _ = spot_daemon(tmp_path, broker.url, {"left": camera()}, scouting=PATIENT)
    with running(daemon) as outcome:
        seen.wait("detections", 4)
    assert outcome.result() == 0
    assert len(seen.wait("alerts")) == 1


def test_a_failing_back_end_ends_the_run_and_keeps_the_findings(tmp_path, broker, seen):
    daemon, detector = spot_daemon(tmp_path, broker.url, {"left": camera()}, scouting=PATIENT)
    with running(daemon) as outcome:
        seen.wait("detections", 4)
        detector.error = LeafscoutError("the GPU fell off the bus")
        assert outcome.exception(60) is detector.error
    assert "fell off" in status_once(seen, lambda status: status.state == "failed").problem
    assert len(seen.wait("alerts")) == 1


def test_the_watchdog_follows_the_pipeline_and_a_hang_ends_the_run(
    tmp_path, broker, seen, systemd, monkeypatch
):
    monkeypatch.setattr(daemon_module, "STOP_S", 0.1)
    monkeypatch.setattr(daemon_module, "STALL_S", 0.5)
    daemon, detector = spot_daemon(tmp_path, broker.url, {"left": camera(6)}, status_s=0.1, hang_s=2.5)
    with running(daemon) as outcome:
        wait_for(lambda: "STATUS=healthy" in systemd())
        detector.working.clear()
        wait_for(lambda: systemd() and outcome.done())
        assert "no result for 2.5 s" in str(outcome.exception()) and daemon.stuck
    detector.close()
    said = systemd()
    assert said.index("READY=1") < said.index("WATCHDOG=1")
    assert [line.partition(":")[0] for line in said[-3:]] == [
        "STATUS=stalled",
        "STATUS=stalled",
        "STOPPING=1",
    ]
    wait_for(lambda: [status["state"] for status in seen.json("status")[-2:]] == ["stalled", "failed"])


def test_the_watchdog_is_fed_with_no_broker_and_no_camera(tmp_path, broker, systemd):
    broker.kill()
    usb = Unpluggable()
    usb.plugged = False
    with running(spot_daemon(tmp_path, broker.url, {"usb": usb.source}, status_s=0.1)[0]):
        wait_for(lambda: systemd().count("WATCHDOG=1") > 3 and "STATUS=blind: usb: unplugged" in systemd())


def test_a_long_engine_build_extends_the_start_and_can_be_stopped(tmp_path, broker, seen, systemd):
    daemon, _ = spot_daemon(tmp_path, broker.url, {"left": camera()}, status_s=0.1, hang_s=0.1)
    built = threading.Event()
    daemon.models["model"].load = partial(built.wait, 60)
    with running(daemon) as outcome:
        wait_for(lambda: systemd().count("EXTEND_TIMEOUT_USEC=60000000") > 2 and seen.on("status"))
        assert {status["state"] for status in seen.json("status")} == {"starting"}
    assert outcome.result() == 0 and daemon.stuck
    assert "READY=1" not in systemd()
    built.set()


def test_four_sources_get_equal_turns_and_a_tiled_one_pays_for_its_tiles(tmp_path, broker):
    def endless(width):
        return FileSource("file", (Frame(np.tile(ROW.view(n), (1, width, 1)), n, 0, n / 30) for n in count()))

    sources = {"a": endless(1), "b": endless(1), "c": endless(1), "d": endless(3)}
    cameras = {name: {"source": "given", "tiling": name == "d"} for name in sources}
    daemon, _ = spot_daemon(tmp_path, broker.url, sources, 0.01, scouting=EVERY_FRAME, cameras=cameras)
    with running(daemon) as outcome:
        wait_for(lambda: outcome.done() or sum(camera.inferences for camera in daemon.cameras) >= 130)
    assert outcome.result() == 0
    tiles = len(daemon.cameras[3].lanes[0].detector.windows((960, 192)))
    passes = np.array([camera.inferences for camera in daemon.cameras]) * (1, 1, 1, tiles)
    assert tiles > 1
    assert passes / passes.sum() == pytest.approx(0.25, abs=0.05)


def test_each_camera_has_the_models_that_it_names(tmp_path, broker, seen):
    models = {"a": {"bundle": "strawberry"}, "b": {"bundle": "strawberry"}}
    cameras = {"both": {"source": "given"}, "one": {"source": "given", "models": ["b"]}}
    sources = {"both": video(2), "one": video(2)}
    assert spot_daemon(tmp_path, broker.url, sources, models=models, cameras=cameras)[0].run() == 0
    seen.wait("alerts", 6)
    assert sorted(alert["camera"] for alert in seen.json("alerts")) == ["both"] * 4 + ["one"] * 2


def test_alerts_keep_their_order_while_the_wall_clock_steps(tmp_path, broker, seen, monkeypatch):
    now = [datetime(1970, 1, 1, tzinfo=timezone.utc)]
    started_s = time.monotonic()
    monkeypatch.setattr(clock, "wall_now", lambda: now[0] + timedelta(seconds=time.monotonic() - started_s))
    monkeypatch.setattr(clock, "kernel_synchronised", lambda: now[0].year == 2031)
    with running(spot_daemon(tmp_path, broker.url, {"left": camera(25)})[0]) as outcome:
        for year in (1970, 2031, 2028):
            now[0] = datetime(year, 6, 1, tzinfo=timezone.utc)
            wait_for(lambda year=year: any(it["time"].startswith(str(year)) for it in seen.json("alerts")))
    assert outcome.result() == 0
    alerts = seen.json("alerts")
    assert [alert["seq"] for alert in alerts] == list(range(1, len(alerts) + 1))
    trust = {alert["time"][:4]: alert["clock_trusted"] for alert in reversed(alerts)}
    assert trust == {"1970": False, "2031": True, "2028": False}
    assert status_once(seen, lambda status: status.state == "stopped").clock_steps >= 2


def test_metrics_are_served_on_loopback_when_asked_for(tmp_path, broker, seen):
    port, name = free_port(), 'left "1"\n'
    with running(spot_daemon(tmp_path, broker.url, {name: camera()}, metrics={"port": port})[0]):
        status_once(seen, lambda status: status.state == "healthy")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/metrics") as page:
            families = list(text_string_to_metric_families(page.read().decode()))
        with pytest.raises(LeafscoutError, match=r"metrics\.port"):
            spot_daemon(
                tmp_path / "second", broker.url, {"a": camera()}, metrics={"port": port}, device_id="b"
            )[0].run()
    values = {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}
    assert values["leafscout_camera_state", name, "ok"] == 1
    assert values["leafscout_camera_frames_total", name] > 0
