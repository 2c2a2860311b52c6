"""Send alerts through kills, broker restarts and a black-holed link, and count what a subscriber got.

The device is a process of its own, running the daemon's Uplink. An alert is committed once
`Uplink.alerts` has returned. Prints one line of JSON, and exits with 1 if anything was lost.
"""

import argparse
import json
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from pathlib import Path

from benchmarks.broker import Mosquitto, Proxy, Subscriber, wait_for
from edge.mqtt.messages import Alert, AlertDraft
from edge.mqtt.outbox import FILE_NAME
from edge.mqtt.settings import MqttSettings, OutboxSettings
from edge.mqtt.uplink import Uplink

PICTURE_EVERY = 10
ALERTS_PER_S = 100
TOGETHER = 2


@dataclass(frozen=True)
class Plan:
    alerts: int = 10_000
    kills: int = 50
    restarts: int = 10
    holes: int = 5
    keepalive_s: int = 5
    seed: int = 0
    crash_broker: bool = False
    """Restart the broker with SIGKILL, which loses what it had acknowledged and not yet passed on."""


@dataclass(frozen=True)
class Outcome:
    committed: int
    received: int
    lost: int
    gaps: int
    """Numbers up to the last `seq` that the subscriber never saw."""
    conflicts: int
    """Numbers that were given to two different alerts."""
    epochs: int
    duplicates: int
    pictures_lost: int
    pictures_never_stored: int
    """The kill came between an alert and its picture."""
    not_kept: int
    """Committed alerts that the device no longer holds for replay."""

    @property
    def passed(self) -> bool:
        faults = self.lost, self.gaps, self.conflicts, self.pictures_lost, self.not_kept
        return not any(faults) and self.epochs == 1


def draft(frame: int = 0, label: str = "Gray Mold") -> AlertDraft:
    return AlertDraft(
        camera="left",
        source="row3.mp4",
        time=datetime.now(timezone.utc),
        clock_trusted=True,
        frame=frame,
        label=label,
        score=0.91,
        box=(812.0, 300.5, 1010.2, 522.0),
        model="strawberry@3fa1c2",
    )


def send(uplink: Uplink, made: AlertDraft, jpeg: bytes | None = None) -> Alert:
    (alert,) = uplink.alerts([made])
    if jpeg:
        uplink.picture(alert, jpeg)
    return alert


def be_the_device(url: str, state_dir: str, alerts: str, keepalive_s: str) -> None:
    """Print each committed alert's `seq` and id, and again once its picture is; at the end, an empty line."""
    settings = MqttSettings(url=url, keepalive_s=int(keepalive_s))
    with Uplink(settings, OutboxSettings(), "chaos", Path(state_dir)) as uplink:
        numbers = range(uplink.health().last_seq + 1, int(alerts) + 1)
        for start in range(0, len(numbers), TOGETHER):
            made = uplink.alerts([draft(number) for number in numbers[start : start + TOGETHER]])
            sys.stdout.write("".join(f"{alert.seq} {alert.id}\n" for alert in made))
            for alert in made:
                if not alert.seq % PICTURE_EVERY:
                    uplink.picture(alert, bytes(20_000))
                    sys.stdout.write(f"{alert.seq} {alert.id} picture\n")
            time.sleep(TOGETHER / ALERTS_PER_S)
        uplink.drain(away_s=60)
        sys.stdout.write("\n")


class _Device:
    def __init__(self, *arguments: object) -> None:
        self.committed: dict[str, int] = {}
        self.pictured: set[str] = set()
        self._seq = 0
        self._done = False
        self._command = [sys.executable, "-um", "benchmarks.chaos", "device", *map(str, arguments)]
        self.start()

    def start(self) -> None:
        self._done = False
        self._process = subprocess.Popen(self._command, stdout=subprocess.PIPE, text=True)

    def run_until(self, seq: float) -> None:
        assert self._process.stdout
        while self._seq < seq and not self._done:
            if fields := self._process.stdout.readline().split():
                self._seq = self.committed[fields[1]] = int(fields[0])
                if fields[2:]:
                    self.pictured.add(fields[1])
            else:
                self._done = True

    def kill(self) -> None:
        with self._process:
            self._process.kill()
            self.run_until(float("inf"))


def _schedule(plan: Plan, chance: random.Random) -> list[tuple[int, str]]:
    """Faults, by the `seq` after which each strikes."""
    span = plan.alerts * 9 // 10
    events = [(chance.randrange(1, span), "kill") for _ in range(plan.kills)]
    for kind, count, end in (("stop", plan.restarts, "start"), ("hole", plan.holes, "restore")):
        for part in range(count):
            share = span // count
            begin = part * share + chance.randrange(1, share // 2)
            events += [(begin, kind), (begin + chance.randrange(1, share // 4), end)]
    return sorted(events)


def run(plan: Plan, folder: Path) -> Outcome:
    chance = random.Random(plan.seed)
    lines = ["persistence true", f"persistence_location {folder}/", "max_queued_messages 1000000"]
    with Mosquitto(folder, lines) as broker, Subscriber(broker.port, session="judge") as seen:
        if plan.crash_broker:  # So that the subscriber's session is on disk.
            broker.restart(signal.SIGTERM)
        with Proxy(broker.port) as link:
            device = _Device(link.url, folder / "state", plan.alerts, plan.keepalive_s)

            def kill() -> None:
                time.sleep(chance.random() * 1.2 * TOGETHER / ALERTS_PER_S)  # In the commit too.
                device.kill()
                device.start()

            faults = {
                "kill": kill,
                "stop": lambda: broker.kill(signal.SIGKILL if plan.crash_broker else signal.SIGTERM),
                "start": broker.start,
                "hole": link.black_hole,
                "restore": link.restore,
            }
            try:
                for seq, fault in _schedule(plan, chance):
                    device.run_until(seq)
                    faults[fault]()
                device.run_until(float("inf"))
            finally:
                device.kill()
        # The broker keeps order, so all that it holds has arrived when this has.
        wait_for(seen.subscribed.is_set)
        seen.client.publish("leafscout/chaos/end", qos=1)
        with suppress(TimeoutError):
            seen.wait("end")
        return _judge(plan, device, seen, folder / "state" / FILE_NAME)


def _judge(plan: Plan, device: _Device, seen: Subscriber, store: Path) -> Outcome:
    committed, alerts = device.committed, seen.json("alerts")
    ids = {alert["id"] for alert in alerts}
    numbers = {alert["seq"] for alert in alerts}
    pictures = {message.topic.rpartition("/")[2] for message in seen.on("images")}
    with closing(sqlite3.connect(store)) as db:
        kept = {alert_id for (alert_id,) in db.execute("SELECT id FROM alerts")}
    return Outcome(
        committed=len(committed),
        received=len(ids),
        lost=len(committed.keys() - ids),
        gaps=len(set(range(1, plan.alerts + 1)) - numbers),
        conflicts=len(set(seen.payloads("alerts"))) - len(numbers),
        epochs=len({alert["epoch"] for alert in alerts}),
        duplicates=len(alerts) - len(ids),
        pictures_lost=len(device.pictured - pictures),
        pictures_never_stored=len(
            {it["id"] for it in alerts if not it["seq"] % PICTURE_EVERY} - pictures - device.pictured
        ),
        not_kept=len(committed.keys() - kept),
    )


def main() -> int:
    if sys.argv[1:2] == ["device"]:
        be_the_device(*sys.argv[2:])
        return 0
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in asdict(Plan()).items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(default, bool):
            parser.add_argument(flag, action="store_true")
        else:
            parser.add_argument(flag, type=int, default=default)
    plan = Plan(**vars(parser.parse_args()))
    if plan.alerts < 10 * max(1, plan.restarts, plan.holes):
        parser.error("--alerts must be at least ten times --restarts and --holes")
    with tempfile.TemporaryDirectory() as folder:
        outcome = run(plan, Path(folder))
    print(json.dumps(asdict(plan) | asdict(outcome)))
    return 0 if outcome.passed else 1


if __name__ == "__main__":
    sys.exit(main())
