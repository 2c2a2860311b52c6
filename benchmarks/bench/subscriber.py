"""From capture to a subscriber: the real daemon, every frame inferred, and a broker on loopback.

Never the user's own broker, whose dashboards would take the benchmark's alerts for real ones.
"""

import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import numpy as np
from paho.mqtt.client import MQTTMessage

from benchmarks.bench.race import feed
from benchmarks.bench.results import Spread
from benchmarks.broker import HOST, Mosquitto, Subscriber, find_mosquitto
from edge.config import load_config
from edge.daemon import Daemon
from edge.demo.broker import embedded_broker
from edge.mqtt.topics import Topics
from edge.sources.source import LiveSource, Pictures

WARM_UP_RESULTS = 3
TOPICS = Topics("bench")


def broker_name() -> str:
    return "Mosquitto" if find_mosquitto() else "amqtt"


@contextmanager
def _broker(folder: Path) -> Iterator[int]:
    if find_mosquitto():
        with Mosquitto(folder) as broker:
            yield broker.port
    else:
        with embedded_broker() as port:
            yield port


def listen_to_daemon(
    model: dict[str, str], camera: Callable[[], Pictures], seconds: float, topic: str, skip_frames: bool
) -> list[MQTTMessage]:
    """What it sends on one of the `TOPICS`. `model` is a table of its configuration."""
    over = threading.Event()
    with (
        tempfile.TemporaryDirectory(prefix="leafscout-bench-") as folder,
        _broker(Path(folder) / "broker") as port,
        Subscriber(port, topic) as subscriber,
    ):
        settings = {
            "device_id": "bench",
            "state_dir": Path(folder) / "state",
            "cameras": {"camera": {"source": "the benchmark's own", "tiling": "off"}},
            "models": {"model": model},
            "scouting": {"skip_frames": skip_frames},
            "mqtt": {"url": f"mqtt://{HOST}:{port}", "protocol": "3.1.1"},
        }
        daemon = Daemon(load_config(None, settings, {}), {"camera": LiveSource("bench", camera)})

        def stop_in_time() -> None:
            while not (daemon.cameras and daemon.cameras[0].inferences > 2 * WARM_UP_RESULTS):
                if over.wait(0.05):
                    return
            over.wait(seconds)
            daemon.stop()

        threading.Thread(target=stop_in_time, name="timer", daemon=True).start()
        try:
            daemon.run()
        finally:
            over.set()
    return subscriber.messages


def capture_to_subscriber(
    model: dict[str, str], frames: Sequence[np.ndarray], seconds: float, fps: float
) -> Spread | None:
    """None if no result was fresh enough to be sent."""
    captured_s: list[float] = []

    def camera() -> Pictures:
        for frame in feed(cycle(frames), float("inf"), fps):
            captured_s.append(time.monotonic())
            yield frame.view

    arrivals = listen_to_daemon(model, camera, seconds, TOPICS.detections, skip_frames=False)[
        WARM_UP_RESULTS:
    ]
    ages_ms = [(it.timestamp - captured_s[json.loads(it.payload)["frame"]]) * 1e3 for it in arrivals]
    return Spread.of(ages_ms) if ages_ms else None
