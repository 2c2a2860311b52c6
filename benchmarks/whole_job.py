"""A video to MQTT alerts, as one process with default settings, beside Ultralytics' trackers with paho.

Both sides run the same weights: the bundle must have been built from the checkpoint that is given.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import av
import numpy as np

from benchmarks.bench.measure import calibration_photos, require_same_weights
from benchmarks.broker import Mosquitto, Subscriber
from benchmarks.process import LEAFSCOUT, time_process
from benchmarks.scouting import load_photo
from benchmarks.scouting_peers import PEERS
from benchmarks.scouting_rows import FPS, Alert, Pass, Row
from calibration.arguments import add_data_arguments, dataset_from
from calibration.dataset import Sample
from calibration.errors import LeafscoutError
from engines import Detector


def write_video(frames: Iterable[np.ndarray], size: tuple[int, int], path: Path) -> None:
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", FPS, {"preset": "veryfast", "crf": "20"})
        stream.width, stream.height = size
        for image in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="bgr24")))
        video.mux(stream.encode())


def film(samples: Sequence[Sample], labels: Sequence[str], path: Path) -> Row:
    """The photos side by side as 720p H.264, at a walking pan."""
    row = Row([load_photo(sample, labels) for sample in samples], Pass("walk", 24 / 1280))
    write_video(row.frames(), row.size, path)
    return row


def _time(command: Sequence[object], port: int, row: Row) -> dict[str, float]:
    with Subscriber(port) as subscriber:
        cost = time_process(command)
        time.sleep(0.5)
    tally = row.tally(Alert(it["frame"], it["label"], it["box"]) for it in subscriber.json("alerts"))
    first_s = subscriber.on("detections")[0].timestamp - cost.started_s
    figures = {"seconds": cost.seconds, "cpu_seconds": cost.cpu_seconds, "first_s": first_s, "mib": cost.mib}
    return {name: round(value, 2) for name, value in figures.items()} | tally._asdict()


def main() -> None:
    from benchmarks.bench.peer import export_peer

    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_job", description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--weights", type=Path, required=True, help="the checkpoint that it was built from")
    add_data_arguments(parser)
    parser.add_argument("--split", default="test", help="tune on val only")
    parser.add_argument("--photos", type=int, default=24)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--trackers", nargs="*", choices=PEERS, default=list(PEERS))
    args = parser.parse_args()
    with Detector(args.bundle) as detector:  # Which leaves it compiled, as the peer's export is.
        bundle, labels, gpu = detector.bundle, detector.labels, detector.backend == "tensorrt"
    require_same_weights(bundle, args.weights)
    dataset = dataset_from(args, labels)
    side = max(bundle.manifest.input_size)
    with redirect_stdout(sys.stderr):
        export = export_peer(args.weights, (side, side), calibration_photos(bundle, dataset), gpu)
    samples = random.Random(0).sample(dataset.split(args.split), args.photos)
    about = {"model": bundle.model_id, "weights": args.weights.name, "input": bundle.manifest.input_size}
    with tempfile.TemporaryDirectory() as folder, Mosquitto(Path(folder) / "broker") as broker:
        row = film(samples, labels, video := Path(folder) / "row.mp4")
        print(json.dumps(about | {"frames": len(row), "objects": len(row.xyxy)}))
        os.environ["LEAFSCOUT_STATE_DIR"] = str(Path(folder) / "state")
        ours = [LEAFSCOUT, "run", "--model", args.bundle, "--source", video, "--broker", broker.url]
        script = [sys.executable, "-I", Path(__file__).with_name("whole_job_peer.py"), export, video]
        commands = {"Leafscout": ours} | {name: [*script, PEERS[name], broker.port] for name in args.trackers}
        for _ in range(args.runs):
            for name, command in commands.items():
                print(json.dumps({"side": name, **_time(command, broker.port, row)}), flush=True)


if __name__ == "__main__":
    try:
        main()
    except LeafscoutError as error:
        sys.exit(str(error))
