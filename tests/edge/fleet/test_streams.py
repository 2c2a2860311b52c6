"""What a device sends on request or on the side: replays, the track, the live view, Home Assistant."""

import base64
import json
import re
import sqlite3
from contextlib import closing
from datetime import datetime, timezone

import cv2
import jinja2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.chaos import send
from calibration.errors import LeafscoutError
from edge.fleet import home_assistant, replay
from edge.fleet.messages import LiveFrame, Replay, Watch, replay_request
from edge.fleet.track import TrackSender
from edge.mqtt.mail import Mail
from edge.mqtt.messages import AlertDraft
from edge.mqtt.settings import MqttSettings, OutboxSettings
from edge.mqtt.uplink import Uplink
from edge.position import track
from edge.position.place import Position
from edge.position.track import TrackLog, TrackPoint
from tests.edge.broker import Subscriber, wait_for

NOON = datetime(2027, 1, 2, 12, tzinfo=timezone.utc)
NO_ALERTS = {"healthy": ["spot"]}


def earlier_run(farm, count):
    """Alerts that the broker has taken, each with a picture that holds its number."""
    fields = {"camera": "left", "source": "s", "time": NOON, "clock_trusted": True, "frame": 0, "model": "m"}
    draft = AlertDraft(label="spot", score=0.9, box=(0, 0, 1, 1), **fields)
    with Uplink(
        MqttSettings(url=farm.broker.url), OutboxSettings(), "rover", farm.folder / "rover"
    ) as uplink:
        alerts = [send(uplink, draft, b"%d" % seq) for seq in range(1, count + 1)]
        assert uplink.drain(60) == 0
    farm.seen.wait("images", count)
    return alerts


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_replay_resends_what_is_kept_and_names_what_is_gone(farm, monkeypatch, protocol):
    monkeypatch.setattr(replay, "MAX_ALERTS", 7)
    alerts = earlier_run(farm, 30)
    with closing(sqlite3.connect(farm.folder / "rover/outbox.db")) as db, db:
        db.execute("DELETE FROM alerts WHERE seq <= 10 OR seq = 13")
    first_time = farm.seen.payloads("alerts")
    farm.start(scouting=NO_ALERTS, mqtt={"protocol": protocol})
    with Subscriber(farm.broker.port) as late:
        (line,) = farm.obeys("replay", "rover")
        assert (line["resent"], line["gone"]) == (19, [[1, 10], [13, 13]])
        pictures = {it.topic.rpartition("/")[2]: int(it.payload) for it in late.wait("images", 19)}
        assert late.payloads("alerts") == first_time[10:12] + first_time[13:]
        assert pictures == {it.id: it.seq for it in alerts[10:12] + alerts[13:]}
    assert farm.send(replay_request("another", 4, 9000)).replay.gone == [(4, 9000)]
    assert farm.send(replay_request(alerts[0].epoch, 31, 40)).replay.gone == []  # Not made yet.
    assert farm.status().delivery.backlog == 0


def test_replay_is_rate_limited(farm, monkeypatch):
    monkeypatch.setattr(replay, "BURST", 3 * replay.LEAST_COST - 1)
    monkeypatch.setattr(replay, "ALERTS_PER_S", 0.001)
    farm.start()
    replies = [farm.send(replay_request("e", 1, 1)) for _ in range(5)]
    assert [it.code for it in replies] == [None] * 3 + ["limited"] * 2 and replies[-1].retry_s > 0
    monkeypatch.setattr(replay, "ALERTS_PER_S", 100)
    assert farm.remote().ask(Replay(epoch="e", first=1, last=1)).outcome == "done"


def test_alerts_on_a_disk_that_cannot_be_read_are_not_called_gone(farm):
    daemon = farm.start(scouting=NO_ALERTS)
    daemon._uplink._outbox._disk.close()
    reply = farm.send(replay_request("e", 1, 1))
    assert (reply.outcome, reply.replay) == ("failed", None)


@given(st.sets(st.integers(5, 30)))
def test_gaps_and_what_is_present_make_up_the_range(present):
    missing = [seq for first, last in replay.gaps(sorted(present), 5, 30) for seq in range(first, last + 1)]
    assert sorted([*missing, *present]) == list(range(5, 31))


def point(number):
    position = Position(lat=50, lon=4, of="vehicle", accuracy_m=1, source="gpsd")
    return TrackPoint(time=NOON, leg=str(number), position=position, footprint=[])


def test_the_track_catches_up_after_an_outage_and_is_not_sent_twice(farm):
    log, legs = TrackLog(farm.folder / "rover"), lambda: [int(it["leg"]) for it in farm.seen.json("track")]
    for number in range(400):
        log.append(point(number))
    farm.start()
    farm.seen.wait("track", 400)
    farm.restart()
    log.append(point(400))
    wait_for(lambda: 400 in legs())
    assert legs() == list(range(401))


@given(st.lists(st.integers(0, 5), max_size=12))
def test_the_track_is_followed_across_rotations_and_torn_lines(tmp_path_factory, bursts):
    folder, mail, number = tmp_path_factory.mktemp("track"), Mail(), 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(track, "MAX_FILE_BYTES", 7 * len(point(0).model_dump_json()))
        for burst in bursts:
            log, sender = TrackLog(folder), TrackSender(folder, mail, "track")
            for _ in range(burst):
                log.append(point(number))
                number += 1
            with (folder / track.CURRENT).open("a") as file:
                file.write('{"v": 1, "ti' * (burst % 2))
            while sender.tick(hurry=True):
                for letter in mail.letters:
                    letter.settled = True
            sender.save()
    assert [int(json.loads(it.payload)["leg"]) for it in mail.letters] == list(range(number))


def test_the_live_view_is_sent_only_under_a_lease(farm):
    daemon, remote = farm.start(scouting={"skip_frames": False}), farm.remote()

    def stays_quiet():
        count, frames = len(farm.seen.on("live")), daemon.cameras[0].frames
        wait_for(lambda: daemon.cameras[0].frames > frames + 8)
        return len(farm.seen.on("live")) == count

    assert stays_quiet() and not farm.seen.on("live")
    with pytest.raises(LeafscoutError, match="choose from left"):
        remote.ask(Watch(camera="right"))
    wait_for(lambda: remote.ask(Watch(camera="left", lease_s=0.5)) and len(farm.seen.on("live")) > 1)
    message = farm.seen.on("live")[-1]
    frame = LiveFrame.model_validate_json(message.payload)
    picture = cv2.imdecode(np.frombuffer(base64.b64decode(frame.jpeg), np.uint8), cv2.IMREAD_COLOR)
    x, y = (np.reshape(frame.detections[0].box, (2, 2)).mean(0) * picture.shape[1] / frame.size[0]).astype(
        int
    )
    assert message.qos == 0 and picture[y, x, 2] > 180 > picture[y, x, 1]
    farm.status(lambda it: not it.fleet.watched)
    wait_for(stays_quiet)


def test_home_assistant_hears_nothing_unless_it_is_configured(farm):
    farm.start()
    farm.seen.wait("images")
    farm.stop()
    assert all(it.topic.startswith("leafscout/") for it in farm.seen.messages)
    assert not farm.seen.on("summary") and not farm.seen.on("last_photo")


def test_home_assistants_templates_read_the_real_messages_whatever_the_names(farm, monkeypatch):
    monkeypatch.setattr(home_assistant, "EVERY_S", 0.05)
    label, camera = "\"}} {{ 1/0 }}\\ é'", "items"
    bundle = farm.bundle("odd", labels=(label, "get", "healthy"))
    settings = {"cameras": {camera: {"source": "given"}}, "models": {"model": {"bundle": str(bundle)}}}
    daemon = farm.start("row 1", home_assistant={"enabled": True}, **settings)
    farm.seen.wait("last_photo")
    farm.seen.wait("images")
    farm.status(lambda it: it.delivery.sent and not it.delivery.backlog, "row 1")
    farm.broker.restart()  # It forgets all that it retained.
    late = farm.enter(Subscriber(farm.broker.port, "#"))
    latest = lambda: {it.topic: it.payload for it in late.messages[:]}  # noqa: E731
    wait_for(lambda: late.on("last_photo") and late.on("status") and late.on("availability"))
    (topic,) = [it for it in latest() if re.fullmatch(r"homeassistant/device/[A-Za-z0-9_-]+/config", it)]
    config = json.loads(latest()[topic])
    entities = {it["name"]: it for it in config["components"].values()}

    def shows(entity):
        value = latest()[entity.get("state_topic") or entity["topic"]].decode()
        value_json = json.loads(value) if value.startswith("{") else None
        template = jinja2.Template(entity["value_template"], undefined=jinja2.StrictUndefined)
        return template.render(value=value, value_json=value_json)

    assert config["origin"]["name"] and config["device"]["identifiers"]
    assert len({it["unique_id"] for it in entities.values()}) == len(entities)
    assert latest()[entities.pop("Last photo")["image_topic"]] == farm.seen.payloads("images")[0]
    wait_for(lambda: shows(entities["State"]) == "healthy")
    expected = {"Unsent alerts": "0", "Alerts": "1", "Last finding": label, label: "1", "get": "0"}
    assert {name: shows(it) for name, it in entities.items()} == expected | {
        "State": "healthy",
        "items fault": "OFF",
    }
    assert shows(config["availability"][0]) == "online"
    daemon.cameras[0].condition = lambda: ("black", "the lens is covered")
    wait_for(lambda: shows(entities["items fault"]) == "ON")
    farm.stop("row 1")
    wait_for(lambda: shows(config["availability"][0]) == "offline")
