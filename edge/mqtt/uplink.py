"""The daemon's one way to the broker."""

import threading
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from calibration.errors import LeafscoutError
from edge.mqtt.connection import connect
from edge.mqtt.link import Link
from edge.mqtt.live import Live, Status
from edge.mqtt.login import Login
from edge.mqtt.messages import Alert, AlertDraft, DeliveryStatus
from edge.mqtt.outbox import Outbox
from edge.mqtt.problems import Problems
from edge.mqtt.settings import MqttSettings, OutboxSettings
from edge.mqtt.store import KINDS
from edge.mqtt.topics import ROOT, Topics


class Uplink:
    """Starts connecting at once. Any thread may call any method, and only `drain` waits for the broker."""

    def __init__(self, mqtt: MqttSettings, outbox: OutboxSettings, device_id: str, state_dir: Path) -> None:
        self.topics = Topics(device_id)
        self._device_id = device_id
        login = Login.load(mqtt, device_id)
        self._problems = Problems()
        self._live = Live()
        self._outbox = Outbox(state_dir, outbox, device_id, self._problems)
        self._link = Link(login, device_id, self._outbox, self._live, self._problems)
        self.mail, self.span, self.kept = self._live.mail, self._outbox.span, self._outbox.kept
        self.mail.wake = self._link.wake

    def __enter__(self) -> "Uplink":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Send what can go in a moment, and say `stopped`. Takes under 2 s, even on a dead link."""
        self._link.stop()
        self._outbox.close()

    @property
    def lost(self) -> int:
        """After `close`: how many alerts reached neither the disk nor the broker."""
        return self._outbox.lost

    def alerts(self, drafts: Sequence[AlertDraft]) -> list[Alert]:
        """On disk when this returns, or else in memory, with `durable` false in `health()`."""
        alerts = self._outbox.add(drafts)
        self._link.wake()
        return alerts

    def picture(self, alert: Alert, jpeg: bytes) -> None:
        """Apart from its alert, which need not wait for it to be encoded and stored."""
        self._outbox.attach(alert, jpeg)
        self._link.wake()

    def detections(self, record: dict[str, Any]) -> None:
        """One frame's result, with the fields of `FrameResult`. It is dropped if it cannot go soon."""
        self._live.put({"device": self._device_id, **record})
        self._link.wake()

    def status(self, payload: BaseModel, expiry_s: float) -> None:
        """Replaces any status that has not gone yet."""
        self._live.status = Status(payload.model_dump_json().encode(), time.monotonic() + expiry_s)
        self._link.wake()

    @property
    def connections(self) -> int:
        """How many there have been."""
        return self._link.tally["connections"]

    def health(self) -> DeliveryStatus:
        stored, tally, protocol = self._outbox.health(), self._link.tally, self._link.protocol
        return stored.model_copy(
            update={
                "connected": protocol is not None,
                "protocol": protocol,
                "reconnects": max(0, tally["connections"] - 1),
                "sent": tally["alerts"],
                "refused": tally["refused"],
                "dropped": stored.dropped.model_copy(update={"detections": self._live.dropped}),
                "problem": self._problems.current,
                "last_problem": self._problems.last,
            }
        )

    def drain(self, away_s: float = 10, stop: threading.Event | None = None) -> int:
        """Wait until all is sent, or nothing has been for `away_s`. Returns how many alerts still wait."""
        stop = stop or threading.Event()
        sent, deadline = -1, 0.0
        while any(map(self._outbox.backlog, KINDS)):
            if sent != (sent := sum(self._link.tally[kind] for kind in KINDS)):
                deadline = time.monotonic() + away_s
            if time.monotonic() >= deadline or stop.wait(0.01):
                break
        return self._outbox.backlog("alerts")


def round_trip(mqtt: MqttSettings, device_id: str) -> str:
    """Send a message to ourselves through the broker, and say how it went in one line.

    It has a client id of its own and no will, so a running daemon and its subscribers notice nothing.
    """
    topics = Topics(device_id)
    token = uuid.uuid4().hex[:8]
    connection = connect(Login.load(mqtt, device_id), f"{ROOT}-probe-{token}", mqtt.keepalive_s)
    fix = f"let this login read and write {topics.everything} in the broker's ACL"
    try:
        connection.subscribe(topics.probe)
        started_s = time.monotonic()
        connection.publish(topics.probe, token.encode(), qos=1)
        while not any(message.payload == token.encode() for message in connection.received):
            if time.monotonic() > started_s + mqtt.keepalive_s:
                raise LeafscoutError(f"{mqtt.url} did not pass on a message on {topics.probe}: {fix}")
            for _, reason in connection.poll(0.1):
                if reason.is_failure:
                    raise LeafscoutError(f"{mqtt.url} refused {topics.probe} ({reason}): {fix}")
        took_ms = (time.monotonic() - started_s) * 1000
    finally:
        connection.disconnect()
    return f"{mqtt.url}, MQTT {connection.protocol}, round trip {took_ms:.1f} ms"
