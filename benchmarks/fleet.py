"""What steering a device costs it: `python -m benchmarks.fleet [swap] [view]`.

Each prints one JSON line, and the exit status is 1 if any misses its target. They need Mosquitto, and use
loopback only.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.broker import Mosquitto, Proxy, Subscriber, wait_for
from benchmarks.daemon import EVERY_FRAME, Figures, main
from benchmarks.daemon_rig import Row, running, spot_daemon
from edge.config import load_config
from edge.daemon import Daemon
from edge.demo.row import FPS, DrawnRow
from edge.fleet.keys import create_key, public_text
from edge.fleet.messages import Watch
from edge.fleet.remote import Remote
from edge.fleet.signer import Signer
from edge.mqtt.login import Login
from edge.mqtt.messages import Alert, AlertDraft
from edge.mqtt.settings import MqttSettings
from edge.sources import LiveSource
from edge.sources.source import Pictures
from engines.runtime.bundle import Bundle


def swap(folder: Path, broker: Mosquitto, deployments: int = 3) -> Figures:
    """The shipped model is deployed with no cache, and rolled back, while a camera walks the drawn row."""
    cache, key_file, row, shipped = folder / "cache", folder / "key", DrawnRow(), Bundle.load("strawberry")
    os.environ["LEAFSCOUT_CACHE_DIR"] = str(cache)

    def walk() -> Pictures:
        started_s = time.monotonic()
        for index in count():
            time.sleep(max(0, started_s + index / FPS - time.monotonic()))
            yield partial(row.frame, index)

    def fleet(*arguments: str | Path) -> float:
        shutil.rmtree(cache, ignore_errors=True)
        started_s, command = time.monotonic(), Path(sys.executable).with_name("leafscout")
        options: list[str | Path] = ["rig", "--broker", broker.url, "--fleet-key", key_file]
        subprocess.run([command, "fleet", *arguments, *options], check=True, stdout=sys.stderr)
        return time.monotonic() - started_s

    flags = {"broker": broker.url, "device_id": "rig", "state_dir": folder, "source": "given"}
    tables = {"scouting": EVERY_FRAME, "fleet": {"public_key": public_text(create_key(key_file))}}
    daemon = Daemon(load_config(None, flags | tables, {}), {"camera": LiveSource("row", walk)})
    bundles = [folder / f"new-{number}" for number in range(deployments)]
    for path in bundles:
        replace(shipped, manifest=shipped.manifest.model_copy(update={"name": path.name})).save(path)
    with Subscriber(broker.port) as seen, running(daemon):
        seen.wait("detections", 30, 600)
        took_s = [fleet("deploy", path) for path in bundles]
        fleet("rollback")
        last_frame = seen.json("detections")[-1]["frame"]
        wait_for(lambda: json.loads(seen.on("detections")[-1].payload)["frame"] > last_frame + 4 * FPS)
    results, gaps_s = seen.json("detections"), np.diff([it.timestamp for it in seen.on("detections")])
    at_swaps_s = [gaps_s[n] for n in range(len(gaps_s)) if results[n]["model"] != results[n + 1]["model"]]
    found = Counter(row.lesion_at(it["frame"], it["label"], it["box"]) for it in seen.json("alerts"))
    # Those that had passed by the time that the first model had loaded were never to be seen.
    lesions = row.shown(last_frame) - row.shown(results[0]["frame"] + 1)
    missed, repeated = (
        sum(test(found[it]) for it in lesions) for test in (lambda n: n == 0, lambda n: n > 1)
    )
    return {
        "swaps": len(at_swaps_s),
        "median_gap_s": round(float(np.median(gaps_s)), 3),
        "longest_gap_at_a_swap_s": round(max(at_swaps_s), 3),
        "longest_gap_s": round(gaps_s.max(), 3),
        "deploy_s": round(float(np.median(took_s)), 1),
        "lesions": len(lesions),
        "missed": missed,
        "repeated": repeated,
        "met": bool(gaps_s.max() < 1) and not missed,
    }


def view(folder: Path, broker: Mosquitto, alerts: int = 20, bytes_per_s: int = 64_000) -> Figures:
    """An alert's time from the outbox to a subscriber over a thin link, unwatched and then watched."""
    key, figures = create_key(folder / "key"), {}
    with Proxy(broker.port) as link, Subscriber(broker.port) as seen:
        link.bytes_per_s = bytes_per_s
        camera = LiveSource("row", partial(Row().pictures, 9))
        daemon, _ = spot_daemon(folder, link.url, {"row": camera}, fleet={"public_key": public_text(key)})
        with running(daemon):
            seen.wait("alerts")
            made_s: dict[str, float] = {}
            store = daemon._uplink.alerts

            def store_and_note(drafts: Sequence[AlertDraft]) -> list[Alert]:
                now, made = time.monotonic(), store(drafts)
                made_s.update({alert.id: now for alert in made})
                return made

            daemon._uplink.alerts = store_and_note  # type: ignore[method-assign]
            login = Login.load(MqttSettings(url=broker.url), "fleet")
            with closing(Remote(login, "rig", Signer(key), 30)) as remote:
                for phase in ("unwatched", "watched"):
                    first = len(seen.on("alerts")) + 1
                    while len(seen.on("alerts")) < first + alerts:
                        if phase == "watched":
                            remote.ask(Watch(camera="row"))
                        time.sleep(2)
                    ages_s = [
                        it.timestamp - made_s[json.loads(it.payload)["id"]]
                        for it in seen.on("alerts")[first:]
                    ]
                    figures[f"{phase}_median_ms"] = round(float(np.median(ages_s)) * 1e3)
                    figures[f"{phase}_worst_ms"] = round(max(ages_s) * 1e3)
    pictures = seen.on("live")
    fps = (len(pictures) - 1) / (pictures[-1].timestamp - pictures[0].timestamp)
    added_ms = figures["watched_worst_ms"] - figures["unwatched_worst_ms"]
    return {**figures, "live_fps": round(fps, 1), "met": added_ms < 250}


if __name__ == "__main__":
    raise SystemExit(main({"swap": swap, "view": view}, __doc__))
