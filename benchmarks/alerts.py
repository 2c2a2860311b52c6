"""From a finding's confirmation to its alert at a subscriber, in the daemon, while it watches a row go by.

The time includes the flush, so set TMPDIR to a folder on the disk that the daemon will use. The camera, the
broker and the subscriber share the daemon's cores.
"""

import argparse
import json
import math
import random
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

from benchmarks.bench.race import feed
from benchmarks.bench.results import Spread
from benchmarks.bench.subscriber import TOPICS, listen_to_daemon
from benchmarks.scouting import load_photo
from benchmarks.scouting_rows import FPS, Pass, Row
from calibration.arguments import add_data_arguments, dataset_from
from edge.scouting.finding import Finding
from edge.scouting.scout import Scout
from edge.sources.source import Pictures
from engines.runtime.bundle import Bundle


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.alerts", description=__doc__)
    parser.add_argument("bundle")
    add_data_arguments(parser)
    parser.add_argument("--photos", type=int, default=80, help="from the validation split")
    args = parser.parse_args(argv)
    labels = Bundle.load(args.bundle).manifest.labels
    samples = random.Random(0).sample(dataset_from(args, labels).split("val"), args.photos)
    row = Row([load_photo(sample, labels) for sample in samples], Pass("brisk", 0.05))
    confirmed_s: dict[tuple[int, str, float], float] = {}
    see = Scout.see

    def camera() -> Pictures:
        return (frame.view for frame in feed(row.frames(), math.inf, FPS))

    def see_and_note(*arguments: Any) -> list[Finding]:
        findings, now = see(*arguments), time.monotonic()
        confirmed_s.update({(it.frame.index, it.label, round(it.score, 4)): now for it in findings})
        return findings

    with mock.patch.object(Scout, "see", see_and_note):
        arrivals = listen_to_daemon({"bundle": args.bundle}, camera, len(row) / FPS, TOPICS.alerts, True)
    times_ms = []
    for message in arrivals:
        alert = json.loads(message.payload)
        # What was still waiting at the stop was never confirmed by a frame.
        if since_s := confirmed_s.get((alert["frame"], alert["label"], alert["score"])):
            times_ms.append((message.timestamp - since_s) * 1e3)
    if not times_ms:
        raise SystemExit("the row raised no alert: give more --photos")
    print(json.dumps({"alerts": len(times_ms), **Spread.of(times_ms).model_dump()}))


if __name__ == "__main__":
    main()
