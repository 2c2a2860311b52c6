"""Leafscout and Ultralytics around the same FP16 network, in turns, on the same frames."""

import argparse
import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle
from pathlib import Path
from statistics import fmean, median
from typing import Any

import cv2
import numpy as np

from benchmarks.bench.figures import as_text
from benchmarks.bench.peer import Peer
from benchmarks.bench.race import REST_S, Runner, feed
from benchmarks.gpu import stand_in
from benchmarks.gpu.floor import upload_floor
from benchmarks.gpu.models import our_bundle, peer_engine
from calibration.boxes import iou
from edge.demo.row import DrawnRow
from engines import Detections, Detector

OURS, SHAPE = "Leafscout", (640, 384)
PEER_SHAPES = {"Ultralytics tuned": SHAPE, "Ultralytics default": (640, 640)}
FRAME_SIZES = {"1080p": (1920, 1080), "4K": (3840, 2160)}
# More than a processor's caches hold, as a camera's frames are never in them.
FRAMES = 32
ROUNDS = 5
MIN_AGREEMENT = 0.9


class StreamingPeer(Peer):
    """`stream` is one `predict` call, as for a video, which spares it the set-up of a call for each frame."""

    def stream(self, frames: Iterable[np.ndarray]) -> Iterator[Detections]:
        from ultralytics.data.loaders import LoadPilAndNumpy, SourceTypes

        class Frames(LoadPilAndNumpy):
            source_type = SourceTypes(from_img=True)

            def __iter__(self) -> Iterator[Any]:
                return ((self.paths, [frame], [""]) for frame in frames)

        source = Frames(np.zeros((1, 1, 3), np.uint8))
        for result in self._model.predict(source, stream=True, conf=self.conf, **self._settings):
            rows, size = result.boxes.data.cpu().numpy(), result.orig_shape[::-1]
            yield Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), (), size, result.speed)


def make_frames(photos: Path | None, size: tuple[int, int]) -> list[np.ndarray]:
    """Two photos side by side in each, or else a drawn row."""
    if photos is None:
        row = DrawnRow()
        return [cv2.resize(row.frame(4 * index), size) for index in range(FRAMES)]
    paths = sorted(photos.glob("*.jpg"))[:FRAMES]
    halves = [cv2.resize(cv2.imread(str(path)), (size[0] // 2, size[1])) for path in paths]
    return [np.hstack([halves[(at + side) % len(halves)] for side in (0, 1)]) for at in range(FRAMES)]


def agreement(ours: Iterable[Detections], theirs: Iterable[Detections]) -> dict[str, int]:
    """How many boxes each found, and how many of ours have a twin: the same class, at IoU 0.9 or more."""
    counts = {"ours": 0, "theirs": 0, "same": 0}
    for a, b in zip(ours, theirs, strict=True):
        twins = (iou(a.xyxy, b.xyxy) >= 0.9) & (a.class_ids[:, None] == b.class_ids)
        for name, count in zip(counts, (len(a), len(b), int(twins.any(axis=1).sum())), strict=True):
            counts[name] += count
    return counts


def _one_at_a_time(runner: Runner, frames: Iterable[np.ndarray]) -> Iterator[Detections]:
    # The peer's stream is itself one frame at a time, and is its quickest way.
    return runner.stream(frames) if isinstance(runner, Peer) else map(runner, frames)


def _time_frames(found: Iterator[Detections], samples: dict[str, list[float]]) -> None:
    started = time.perf_counter()
    for result in found:
        frame_ms = (time.perf_counter() - started) * 1e3
        samples["frame_ms"].append(frame_ms)
        samples["outside_ms"].append(frame_ms - result.timing_ms["inference"])
        for stage, ms in result.timing_ms.items():
            samples[f"{stage}_ms"].append(ms)
        started = time.perf_counter()


def race(runners: dict[str, Runner], frames: Sequence[np.ndarray], seconds: float) -> dict[str, Any]:
    """Each runner's medians. Each gets `seconds` one frame at a time, and as long again flat out."""
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in runners}
    for _ in range(ROUNDS):
        for name, runner in runners.items():
            time.sleep(REST_S)
            _time_frames(_one_at_a_time(runner, feed(cycle(frames), seconds / ROUNDS)), samples[name])
            started = time.perf_counter()
            counts = [len(it) for it in runner.stream(feed(cycle(frames), seconds / ROUNDS))]
            samples[name]["fps"].append(len(counts) / (time.perf_counter() - started))
            samples[name]["findings"].append(fmean(counts))
    return {
        name: {figure: median(values) for figure, values in own.items()}
        | {"outside_p95_ms": float(np.percentile(own["outside_ms"], 95))}
        | {"fps_least": min(own["fps"]), "fps_most": max(own["fps"])}
        for name, own in samples.items()
    }


def _report(title: str, measured: dict[str, Any]) -> str:
    runners, ours = measured["runners"], measured["runners"][OURS]
    rows = [[figure, *(f"{it[figure]:.3f}" for it in runners.values())] for figure in ours]
    leads = [
        f"{name}: {ours['fps'] / runners[name]['fps']:.2f}x its fps, in "
        f"{ours['outside_ms'] / runners[name]['outside_ms']:.2f} of its time outside the engine"
        for name in PEER_SHAPES
    ]
    notes = [
        f"{key}: " + ", ".join(f"{k} {v:.3g}" for k, v in measured[key].items()) for key in ("boxes", "floor")
    ]
    return "\n".join([as_text([[title, *runners], *rows]), *leads, *notes, ""])


def load_peers(weights: Path, conf: float) -> dict[str, Runner]:
    peers: dict[str, Runner] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, shape in PEER_SHAPES.items():
            peers[name] = peer = StreamingPeer(peer_engine(weights, shape, Path(folder)), shape, conf, True)
            peer(np.zeros((*shape[::-1], 3), np.uint8))
    return peers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    sys.modules.update(stand_in.modules())
    bundle = our_bundle(args.weights, SHAPE)
    peers, sizes, agreed = load_peers(args.weights, bundle.manifest.conf), {}, True
    with Detector(bundle, "fp16", backend="tensorrt") as detector:
        for title, size in FRAME_SIZES.items():
            frames = make_frames(args.photos, size)
            boxes = agreement(detector.stream(frames), peers["Ultralytics tuned"].stream(frames))
            agreed &= boxes["same"] >= MIN_AGREEMENT * max(boxes["ours"], boxes["theirs"], 1)
            runners = race({OURS: detector, **peers}, frames, args.seconds)
            sizes[title] = {"runners": runners, "boxes": boxes, "floor": upload_floor(frames, SHAPE)}
            print(f"{detector.description}\n{_report(title, sizes[title])}", flush=True)
    result = {"machine": detector.hardware, "stand_in": stand_in.is_needed(), "sizes": sizes}
    args.out.write_text(json.dumps(result, indent=1))
    if not agreed:
        print("The two do not find the same boxes, so these figures compare nothing")
    return int(not agreed)


if __name__ == "__main__":
    sys.exit(main())
