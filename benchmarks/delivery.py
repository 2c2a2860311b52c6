"""Recovery time and memory of the uplink, against Mosquitto on loopback. Prints a line of JSON for each."""

import argparse
import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.broker import Mosquitto, Proxy, wait_for
from benchmarks.chaos import draft, send
from edge.mqtt import link
from edge.mqtt.settings import MqttSettings, OutboxSettings
from edge.mqtt.uplink import Uplink

Figures = dict[str, float]
FRAME = {
    "source": "row3.mp4",
    "frame": 41,
    "size": [1920, 1080],
    "detections": [{"label": "Gray Mold", "score": 0.91, "box": [812.0, 300.5, 1010.2, 522.0]}],
    "timing_ms": {"preprocess": 0.3, "inference": 4.1, "postprocess": 0.1},
}


def _uplink(url: str, folder: Path) -> Uplink:
    return Uplink(MqttSettings(url=url), OutboxSettings(), "bench", folder / "state")


def _resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def recovery(folder: Path, count: int = 5) -> Figures:
    """From the end of an outage of 0.5 to 16 s until the broker has accepted an alert made during it."""
    chance = random.Random(0)
    figures: Figures = {"outages": count}
    with Mosquitto(folder) as broker, Proxy(broker.port) as proxy, _uplink(proxy.url, folder) as uplink:
        outages = {"killed": (broker.kill, broker.start), "black_hole": (proxy.black_hole, proxy.restore)}
        for name, (begin, end) in outages.items():
            took_s = []
            for lasting_s in [0.5, 16, *(chance.uniform(0.5, 16) for _ in range(count))][:count]:
                wait_for(lambda: uplink.health().connected)
                begin()
                send(uplink, draft())
                time.sleep(lasting_s)
                end()
                returned_s = time.monotonic()
                wait_for(lambda: not uplink.health().backlog)
                took_s.append(time.monotonic() - returned_s)
            figures[f"{name}_max_s"] = max(took_s)
        proxy.black_hole()
        send(uplink, draft())
        closing_s = time.monotonic()
        uplink.close()
        figures["close_on_dead_link_s"] = time.monotonic() - closing_s
    return figures


def backlog(folder: Path, count: int = 100_000) -> Figures:
    """Resident memory while the backlog builds up with the broker away, and while it is sent."""
    with Mosquitto(folder) as broker, _uplink(broker.url, folder) as uplink:
        send(uplink, draft())
        uplink.drain()
        broker.kill()
        before = _resident_mib()
        for frame in range(count):
            send(uplink, draft(frame))
        held, peak = uplink.health(), _resident_mib()
        broker.start()
        wait_for(lambda: uplink.health().connected)
        started_s = time.monotonic()
        while uplink.health().backlog:
            peak = max(peak, _resident_mib())
            time.sleep(0.05)
        return {
            "backlog": held.backlog,
            "added_mib": peak - before,
            "disk_mib": held.disk_bytes / 2**20,
            "sent_per_s": count / (time.monotonic() - started_s),
        }


def reconnects(folder: Path, count: int = 200) -> Figures:
    """What grows over many lost connections, with traffic on each, after 50 to warm up."""
    link.RETRY_S = 0.01
    with Mosquitto(folder) as broker, Proxy(broker.port) as proxy, _uplink(proxy.url, folder) as uplink:

        def measure(rounds: int) -> Figures:
            for _ in range(rounds):
                proxy.cut()
                send(uplink, draft(), bytes(30_000))
                uplink.drain()
                uplink.detections(FRAME)
            time.sleep(0.5)
            descriptors = len(list(Path("/proc/self/fd").iterdir()))
            counts = {"threads": threading.active_count(), "descriptors": descriptors}
            return {"reconnects": uplink.health().reconnects, "mib": _resident_mib(), **counts}

        before, after = measure(50), measure(count)
    return {f"added_{name}": after[name] - before[name] for name in before} | {"resident_mib": after["mib"]}


MEASURES: dict[str, Callable[..., Figures]] = {
    measure.__name__: measure for measure in (recovery, backlog, reconnects)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", nargs="?", choices=MEASURES, help="all of them if left out")
    parser.add_argument("--count", type=int, help="alerts, outages or reconnects")
    args = parser.parse_args()
    if not args.measure:
        for name in MEASURES:  # A process each, or one's freed memory would hide the next one's growth.
            subprocess.run([sys.executable, "-m", "benchmarks.delivery", name, *sys.argv[1:]], check=True)
        return
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        figures = MEASURES[args.measure](Path(folder), *([args.count] if args.count else []))
    print(json.dumps({"measure": args.measure} | {name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
