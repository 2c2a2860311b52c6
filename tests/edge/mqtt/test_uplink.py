"""The ordinary path, against Mosquitto."""

import asyncio
import socket
import threading
from datetime import datetime, timezone
from types import SimpleNamespace

import pytest

from benchmarks.chaos import draft, send
from benchmarks.delivery import FRAME
from calibration.errors import LeafscoutError
from edge.mqtt import connection, link, live
from edge.mqtt.connection import connect
from edge.mqtt.login import Login
from edge.mqtt.messages import Alert, DeliveryStatus
from edge.mqtt.settings import MqttSettings
from edge.mqtt.uplink import round_trip
from tests.edge.broker import free_port, wait_for


@pytest.fixture(autouse=True)
def _never_stale(monkeypatch):
    monkeypatch.setattr(live, "STALE_S", 600)


@pytest.mark.parametrize(("asked", "spoken"), [("auto", "5"), ("3.1.1", "3.1.1")])
def test_each_topic(rig, asked, spoken):
    broker = rig.broker()
    seen = rig.subscriber(broker)
    uplink = rig.uplink(broker, "Böden <2>", protocol=asked)
    alert = send(uplink, draft(label='=1+1 "<b>"'), b"jpeg")
    uplink.detections(FRAME | {"camera": "left", "time": datetime(1970, 1, 1, tzinfo=timezone.utc)})
    uplink.status(DeliveryStatus(backlog=7), expiry_s=600)
    assert uplink.drain(60) == 0
    seen.wait("detections")
    health = uplink.health()
    assert (health.connected, health.protocol, health.sent, health.last_seq) == (True, spoken, 1, 1)
    uplink.close()

    assert [message.payload for message in seen.wait("availability", 2)] == [b"online", b"stopped"]
    assert seen.json("alerts") == [alert.model_dump(mode="json")]
    assert Alert.model_validate_json(seen.payloads("alerts")[0]).device == "Böden <2>"
    assert [(m.topic, m.payload) for m in seen.on("images")] == [
        (f"leafscout/Böden <2>/images/{alert.id}", b"jpeg")
    ]
    named = {"v": 1, "device": "Böden <2>", "camera": "left", "time": "1970-01-01T00:00:00.000Z"}
    assert seen.json("detections") == [FRAME | named | {"model": None}]
    assert [seen.on(kind)[0].qos for kind in ("alerts", "images", "detections")] == [1, 1, 0]
    late = rig.subscriber(broker)
    assert late.wait("availability")[0].payload == b"stopped"
    assert late.wait("status")[0].retain
    assert late.json("status")[0]["backlog"] == 7


def test_the_broker_is_told_when_a_status_expires(rig):
    broker = rig.broker()
    reader = connect(Login.load(MqttSettings(url=broker.url, protocol="5"), "reader"), "reader", 30)
    reader.subscribe("leafscout/rover/status")
    rig.uplink(broker).status(DeliveryStatus(), expiry_s=600)
    wait_for(lambda: (reader.poll(0.1), reader.received)[1])
    assert 500 < reader.received[0].properties.MessageExpiryInterval <= 600
    reader.disconnect()


def test_an_invalid_frame_result_costs_only_itself(rig):
    broker = rig.broker()
    seen, uplink = rig.subscriber(broker), rig.uplink(broker)
    uplink.detections(FRAME | {"timing_ms": {"inference": float("nan")}})
    uplink.detections(FRAME)
    seen.wait("detections")
    health = uplink.health()
    assert (health.dropped.detections, health.reconnects) == (1, 0)
    assert "timing_ms.inference" in health.last_problem


def test_small_packets_are_not_held_back(rig):
    broker = rig.broker()
    opened = connect(Login.load(MqttSettings(url=broker.url), "rover"), "rover", 30)
    assert opened._client.socket().getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    opened.disconnect()


def test_drain_gives_up_on_an_absent_broker_and_can_be_stopped(rig):
    uplink = rig.uplink(SimpleNamespace(url=f"mqtt://127.0.0.1:{free_port()}"))
    for _ in range(3):
        send(uplink, draft())
    assert uplink.drain(away_s=0.1) == 3
    stop = threading.Event()
    stop.set()
    assert uplink.drain(away_s=3600, stop=stop) == 3
    assert "Connection refused" in wait_for(lambda: uplink.health().problem)


def test_a_round_trip_leaves_the_daemon_connected(rig):
    broker = rig.broker()
    seen, uplink = rig.subscriber(broker), rig.uplink(broker)
    seen.wait("availability")
    assert "MQTT 5, round trip" in round_trip(MqttSettings(url=broker.url, keepalive_s=30), "rover")
    send(uplink, draft())
    seen.wait("alerts")
    assert (uplink.health().reconnects, seen.payloads("availability")) == (0, [b"online"])


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_a_round_trip_finds_a_denial(rig, protocol):
    (rig.folder / "acl").write_text("topic read leafscout/#\n")
    broker = rig.broker(f"acl_file {rig.folder / 'acl'}")
    with pytest.raises(LeafscoutError, match="read and write leafscout/rover/#"):
        round_trip(MqttSettings(url=broker.url, protocol=protocol, keepalive_s=2), "rover")


def test_a_round_trip_with_no_broker():
    with pytest.raises(LeafscoutError, match="check that it runs"):
        round_trip(MqttSettings(url=f"mqtt://127.0.0.1:{free_port()}"), "rover")


def test_a_broker_without_mqtt_5_and_then_one_with_it(rig, monkeypatch):
    from amqtt.broker import Broker

    monkeypatch.setattr(connection, "PROMPT_S", 0.4)
    modern = rig.broker()
    port = free_port()
    proxy = rig.proxy(SimpleNamespace(port=port))

    def scout():
        uplink = rig.uplink(proxy)
        send(uplink, draft(), b"jpeg")
        assert uplink.drain(60) == 0
        assert uplink.health().protocol == "3.1.1"
        proxy.target_port = modern.port  # The old connection stays up.
        monkeypatch.setattr(link, "GUESS_S", 0)
        wait_for(lambda: uplink.health().protocol == "5")

    async def serve():
        listener = {"type": "tcp", "bind": f"127.0.0.1:{port}"}
        anyone = {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}}
        broker = Broker({"listeners": {"default": listener}, "plugins": anyone})
        await broker.start()
        try:
            await asyncio.to_thread(scout)
        finally:
            await broker.shutdown()

    asyncio.run(serve())


def test_a_login_that_goes_unanswered_once_does_not_downgrade(rig):
    proxy = rig.proxy(rig.broker())
    proxy.black_hole()
    uplink = rig.uplink(proxy)
    wait_for(lambda: proxy.connections)
    proxy.restore()
    proxy.cut()
    assert wait_for(lambda: uplink.health().protocol) == "5"
