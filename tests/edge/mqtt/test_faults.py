"""The ways in which a broker, a link and plain paho fail, each against Mosquitto."""

import signal
import sqlite3
from contextlib import closing

import pytest

from benchmarks import chaos
from benchmarks.chaos import draft, send
from benchmarks.delivery import FRAME
from edge.mqtt import connection, hangups, link, sender
from edge.mqtt.messages import DeliveryStatus
from tests.edge.broker import needs_mosquitto, wait_for


def problem(uplink, words):
    return wait_for(lambda: words in (text := uplink.health().problem or "") and text)


def numbers(seen):
    return list(dict.fromkeys(alert["seq"] for alert in seen.json("alerts")))


def test_kills_restarts_and_a_black_hole_lose_nothing(tmp_path):
    needs_mosquitto()
    plan = chaos.Plan(alerts=250, kills=4, restarts=2, holes=1, keepalive_s=1, seed=3)
    outcome = chaos.run(plan, tmp_path)
    assert outcome.passed, outcome
    assert outcome.received == 250


def test_a_backlog_outlives_the_process_and_goes_out_in_order_after_the_status(rig):
    broker = rig.broker()
    seen, proxy = rig.subscriber(broker), rig.proxy(broker)
    proxy.black_hole()
    with rig.uplink(proxy, keepalive_s=1) as uplink:
        for frame in range(100):
            send(uplink, draft(frame), b"jpeg")
    uplink = rig.uplink(proxy)
    uplink.status(DeliveryStatus(), 600)
    proxy.restore()
    proxy.cut()
    seen.wait("images", 100)
    kinds = [message.topic.split("/")[2] for message in seen.messages]
    assert [kind for kind in kinds if kind != "availability"] == ["status"] + ["alerts"] * 100 + [
        "images"
    ] * 100
    assert numbers(seen) == list(range(1, 101))


def test_what_the_broker_acknowledged_and_dropped_is_kept_for_replay(rig):
    broker = rig.broker("max_queued_messages 10")
    with rig.subscriber(broker, topic="leafscout/+/alerts", session="station"):
        pass
    uplink = rig.uplink(broker)
    made = [send(uplink, draft(frame)) for frame in range(60)]
    assert uplink.drain(60) == 0
    broker.kill()
    with closing(sqlite3.connect(rig.folder / "state" / "outbox.db")) as db:
        query = "SELECT body FROM alerts WHERE epoch = ? AND seq BETWEEN 11 AND 60 AND sent ORDER BY seq"
        kept = [body.decode() for (body,) in db.execute(query, [made[0].epoch])]
    assert kept == [alert.model_dump_json() for alert in made[10:]]


@pytest.mark.parametrize("busy", [True, False])
def test_a_black_hole_is_noticed_at_both_ends(rig, busy):
    broker = rig.broker()
    seen, proxy = rig.subscriber(broker), rig.proxy(broker)
    uplink = rig.uplink(proxy, keepalive_s=1)
    seen.wait("availability")
    proxy.black_hole()
    if busy:
        send(uplink, draft())
    problem(uplink, "does not answer")
    assert (uplink.health().connected, uplink.health().backlog) == (False, busy)
    if not busy:
        wait_for(lambda: seen.payloads("availability")[-1] == b"offline")
    proxy.restore()
    assert uplink.drain(60) == 0
    wait_for(lambda: seen.payloads("availability")[-1] == b"online" and not uplink.health().problem)
    assert "does not answer" in uplink.health().last_problem


def test_closing_does_not_wait_for_a_dead_link(rig, monkeypatch):
    monkeypatch.setattr(link, "JOIN_S", 0.1)
    proxy = rig.proxy(rig.broker())
    proxy.black_hole()
    uplink = rig.uplink(proxy, protocol="5", keepalive_s=600)
    wait_for(lambda: proxy.connections)
    send(uplink, draft())
    uplink.close()
    proxy.restore()
    assert rig.uplink(proxy).drain(60) == 0


def test_the_pause_between_tries_does_not_grow(rig, monkeypatch):
    """Doubling from 10 ms, the 40th try would be 300 years away."""
    monkeypatch.setattr(link, "RETRY_S", 0.01)
    broker = rig.broker()
    proxy = rig.proxy(broker)
    broker.kill()
    uplink = rig.uplink(proxy, protocol="5")
    send(uplink, draft())
    wait_for(lambda: proxy.connections >= 40)
    broker.start()
    assert uplink.drain(60) == 0


@pytest.mark.parametrize(("allowed", "most"), [(3, 3), (1000, connection.WINDOW)])
def test_a_backlog_stays_within_the_window(rig, monkeypatch, allowed, most):
    rooms, publish = [], connection.Connection.publish

    def watched(self, *args, **options):
        rooms.append(len(self._unanswered) + 1)
        return publish(self, *args, **options)

    monkeypatch.setattr(connection.Connection, "publish", watched)
    broker = rig.broker(f"max_inflight_messages {allowed}")
    broker.kill()
    uplink = rig.uplink(broker)
    for frame in range(200):
        send(uplink, draft(frame))
    broker.start()
    assert uplink.drain(60) == 0
    assert 1 < max(rooms) <= most


def acl(rig, *writable):
    rules = ["topic read leafscout/#", *(f"topic write leafscout/rover/{topic}" for topic in writable)]
    (rig.folder / "acl").write_text("\n".join(rules) + "\n")
    return f"acl_file {rig.folder / 'acl'}"


@pytest.mark.parametrize(("denied", "allowed"), [("alerts", "images"), ("images", "alerts")])
def test_a_denied_topic_blocks_nothing_and_goes_out_once_allowed(rig, denied, allowed):
    broker = rig.broker(acl(rig, "availability", "status", f"{allowed}/#"))
    seen, uplink = rig.subscriber(broker), rig.uplink(broker)
    for frame in range(30):
        send(uplink, draft(frame), b"jpeg")
    assert f"leafscout/rover/{denied}" in problem(uplink, "write leafscout/rover/# in its ACL")
    uplink.status(DeliveryStatus(), 600)
    seen.wait("status")
    seen.wait(allowed, 30)
    health = uplink.health()
    assert (health.backlog if denied == "alerts" else health.picture_backlog) == 30
    assert health.refused

    acl(rig, "#")
    broker.reload()
    assert uplink.drain(60) == 0
    assert len(seen.wait(denied, 30)) == 30
    assert numbers(seen) == list(range(1, 31))
    wait_for(lambda: not uplink.health().problem)
    assert uplink.health().reconnects == 0


def test_a_denial_that_mqtt_3_hides_is_still_reported(rig, monkeypatch):
    monkeypatch.setattr(sender, "ECHO_S", 0.2)
    broker = rig.broker(acl(rig, "availability"))
    uplink = rig.uplink(broker, protocol="3.1.1")
    send(uplink, draft())
    problem(uplink, "hides a denial")
    acl(rig, "#")
    broker.reload()
    wait_for(lambda: send(uplink, draft()) and not uplink.health().problem)


@pytest.mark.parametrize(
    ("limit", "protocol"),
    [("max_packet_size", "5"), ("max_packet_size", "3.1.1"), ("message_size_limit", "5")],
)
def test_an_oversized_message_blocks_nothing_and_goes_out_once_it_fits(rig, monkeypatch, limit, protocol):
    monkeypatch.setattr(hangups, "MAX_SIZE_RETRY_S", 3)
    monkeypatch.setattr(sender, "SKIPPED_RETRY_S", 3)
    broker = rig.broker(f"{limit} 2000")
    seen, uplink = rig.subscriber(broker), rig.uplink(broker, protocol=protocol)
    send(uplink, draft(label="x" * 3000), bytes(50_000))
    for frame in range(30):
        send(uplink, draft(frame), b"jpeg")
    problem(uplink, "too large")
    wait_for(lambda: (uplink.health().backlog, uplink.health().picture_backlog) == (1, 1))
    wait_for(lambda: sorted(numbers(seen)) == list(range(2, 32)))
    assert uplink.health().sent == 30

    broker.lines.pop()
    broker.kill(signal.SIGTERM)
    wait_for(lambda: not uplink.health().connected)
    broker.start()
    assert uplink.drain(60) == 0
    wait_for(lambda: not uplink.health().problem)


def test_an_oversized_detection_does_not_keep_the_link_down(rig):
    broker = rig.broker("max_packet_size 2000")
    uplink = rig.uplink(broker, protocol="3.1.1")
    crowded = FRAME | {"detections": FRAME["detections"] * 100}
    wait_for(lambda: uplink.detections(crowded) or uplink.health().refused)
    assert "rover/detections" in problem(uplink, "too large")
    send(uplink, draft())
    assert uplink.drain(60) == 0


def test_an_exception_in_a_callback_does_not_end_delivery(rig, monkeypatch):
    def fail_once(*_):
        monkeypatch.setattr(connection.Connection, "_on_answer", original)
        raise KeyError("surprise")

    original = connection.Connection._on_answer
    monkeypatch.setattr(connection.Connection, "_on_answer", fail_once)
    uplink = rig.uplink(rig.broker())
    send(uplink, draft())
    assert uplink.drain(60) == 0
    assert "surprise" in uplink.health().last_problem


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_two_devices_with_one_id_are_diagnosed(rig, protocol):
    broker = rig.broker()
    twins = [rig.uplink(broker, state=state, protocol=protocol) for state in "ab"]
    for twin in twins:
        send(twin, draft())
    for twin in twins:
        problem(twin, "another device also has the id 'rover'")
        assert twin.drain(60) == 0


def test_a_restarting_broker_is_not_taken_for_a_twin(rig, caplog):
    broker = rig.broker()
    uplink = rig.uplink(broker)
    for _ in range(4):
        wait_for(lambda: uplink.health().connected)
        broker.kill()
        problem(uplink, "cannot reach")
        broker.start()
    assert "another device" not in caplog.text
    assert caplog.text.count("cannot reach") == 1


def test_on_a_thin_link_an_alert_overtakes_pictures_and_detections_are_dropped(rig):
    broker = rig.broker()
    seen, proxy = rig.subscriber(broker), rig.proxy(broker)
    proxy.bytes_per_s = 20_000
    uplink = rig.uplink(proxy)
    for frame in range(20):
        send(uplink, draft(frame), bytes(10_000))
    wait_for(lambda: uplink.detections(FRAME) or seen.on("images"))
    send(uplink, draft())
    uplink.status(DeliveryStatus(), 600)
    ahead = 20 - uplink.health().picture_backlog + 1
    seen.wait("alerts", 21)
    arrived = [seen.on("alerts")[-1], seen.wait("status")[0]]
    assert (
        sum(image.timestamp < max(m.timestamp for m in arrived) for image in seen.on("images")) <= ahead < 20
    )
    assert uplink.health().dropped.detections
    proxy.bytes_per_s = None


def test_detections_do_not_pile_up_in_front_of_an_alert(rig):
    """Four times as many as the link can carry, for two seconds."""
    broker = rig.broker()
    seen, proxy = rig.subscriber(broker), rig.proxy(broker)
    uplink = rig.uplink(proxy)
    seen.wait("availability")
    proxy.bytes_per_s = 6000
    frames = iter(range(10**6))
    wait_for(lambda: uplink.detections(FRAME | {"frame": next(frames)}) or len(seen.on("detections")) > 45)
    offered = next(frames)
    send(uplink, draft())
    seen.wait("alerts")
    assert len(seen.on("detections")) < 0.75 * offered


def test_a_picture_that_takes_longer_than_the_keepalive_still_arrives(rig):
    broker = rig.broker()
    seen, proxy = rig.subscriber(broker), rig.proxy(broker)
    proxy.bytes_per_s = 20_000
    uplink = rig.uplink(proxy, keepalive_s=1)
    send(uplink, draft(), bytes(30_000))
    assert uplink.drain(60) == 0
    assert uplink.health().picture_backlog == 0
    assert len(seen.wait("images")[0].payload) == 30_000
