"""One benchmark run, top to bottom."""

import argparse
import hashlib
import logging
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np

from benchmarks.bench.race import race
from benchmarks.bench.results import Result, Run
from benchmarks.bench.sensors import Sensors
from benchmarks.bench.start import measure_start
from benchmarks.bench.subscriber import broker_name, capture_to_subscriber
from calibration.arguments import dataset_from
from calibration.dataset import Dataset, Sample
from calibration.errors import LeafscoutError
from calibration.images import encode_jpeg
from calibration.scoring import Scores
from calibration.selection import choose_images
from edge.demo.row import DrawnRow
from edge.sources import open_source
from edge.sources.source import OPEN_TIMEOUT_S
from engines import Detector
from engines.runtime import evaluate
from engines.runtime.backend import choose_backend
from engines.runtime.bundle import Bundle
from engines.runtime.evaluate import SCORING_CONF, default_split
from engines.runtime.manifest import Manifest

log = logging.getLogger(__name__)

FRAMES, MAX_FRAME_BYTES = 40, 400 << 20
DRAWN_SIZE = (1920, 1080)


def _frames(spec: str | None) -> tuple[str, list[np.ndarray]]:
    """Held in memory, so that decoding is not timed."""
    if spec is None:
        row = DrawnRow()
        return "a drawn row (simulated)", [cv2.resize(row.frame(4 * i), DRAWN_SIZE) for i in range(FRAMES)]
    frames: list[np.ndarray] = []
    with open_source(spec) as source:
        for frame in islice(source.frames(2 * OPEN_TIMEOUT_S), FRAMES):
            frames.append(frame.image)
            if sum(image.nbytes for image in frames) > MAX_FRAME_BYTES:
                break
    return source.name, frames


def require_same_weights(bundle: Bundle, weights: Path) -> None:
    digest = hashlib.sha256(weights.read_bytes()).hexdigest()
    if bundle.manifest.provenance.get("weights_sha256", digest) != digest:
        raise LeafscoutError(
            f"{weights} is not the checkpoint that {bundle.model_id} was built from "
            f"({bundle.manifest.provenance.get('weights')}), so the race would not be fair"
        )


def calibration_photos(bundle: Bundle, dataset: Dataset) -> list[Path]:
    """Those that the bundle's build chose, if this is its dataset."""
    count = bundle.manifest.provenance.get("calibration_images", 128)
    return [sample.image for sample in choose_images(dataset.split("train"), count)]


def _peers(
    args: argparse.Namespace, bundle: Bundle, dataset: Dataset | None, frames: Sequence[np.ndarray], gpu: bool
) -> dict[str, Any]:
    require_same_weights(bundle, args.weights)
    try:
        from benchmarks.bench.peer import Peer, export_peer
    except ModuleNotFoundError as error:
        raise LeafscoutError(f"the peer needs {error.name}: `pip install '.[all]'`") from error

    ours = bundle.manifest.input_size
    sizes = {"default": (max(ours), max(ours))} | ({"tuned": ours} if ours[0] != ours[1] else {})
    with tempfile.TemporaryDirectory(prefix="leafscout-bench-") as folder:
        if dataset is not None and "train" in dataset.splits:
            photos = calibration_photos(bundle, dataset)
        else:
            photos = [Path(folder) / f"{index}.jpg" for index in range(len(frames))]
            for photo, frame in zip(photos, frames, strict=True):
                photo.write_bytes(encode_jpeg(frame))
        log.info("Exporting with Ultralytics, which takes minutes the first time")
        exports = {kind: export_peer(args.weights, size, photos, gpu) for kind, size in sizes.items()}
    return {
        f"Ultralytics {kind}": Peer(exports[kind], size, bundle.manifest.conf, gpu, bundle.manifest.iou)
        for kind, size in sizes.items()
    }


def _note_accuracy(result: Result, runner: Any, manifest: Manifest, samples: Sequence[Sample]) -> None:
    if manifest.task == "classify":
        result.accuracy = evaluate.measure(runner, samples).scores.headline
    else:
        scores = cast(Scores, evaluate.judge(manifest, samples, evaluate.predict(runner, samples)).scores)
        result.map50, result.map50_95 = scores.map50, scores.map50_95


def measure(args: argparse.Namespace) -> Run:
    bundle = Bundle.load(args.bundle)
    manifest, backend = bundle.manifest, choose_backend(args.backend)
    if args.against and manifest.task == "classify":
        raise LeafscoutError(
            f"{manifest.name} is a classifier that Ultralytics cannot run: leave out --against"
        )
    precisions = [args.precision] if args.precision else manifest.precisions[::-1]
    dataset = dataset_from(args, manifest.labels, manifest.task) if args.data else None
    samples = dataset.split(args.split or default_split(dataset)) if dataset else []
    source, frames = _frames(args.source)
    size = frames[0].shape[1], frames[0].shape[0]
    sensors = Sensors(gpu=backend == "tensorrt")
    # Ultralytics and NNCF print as they go.
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        ours = {it: stack.enter_context(Detector(bundle, it, backend=backend)) for it in precisions}
        peers = _peers(args, bundle, dataset, frames, backend == "tensorrt") if args.against else {}
        runners = ours | peers
        results = race(dict(runners), frames, args.seconds, args.fps, sensors)
        for result in results:
            result.peer = result.name in peers
            if samples:
                runners[result.name].conf = SCORING_CONF
                _note_accuracy(result, runners[result.name], manifest, samples)
    log.info("Timing start-up, and the way to a subscriber")
    logging.disable(logging.INFO)
    try:
        for result in results[: len(ours)]:
            result.start_s, result.memory_mib = measure_start(args.bundle, result.name, backend, size)
            model = {"bundle": args.bundle, "precision": result.name, "backend": backend}
            result.subscriber_ms = capture_to_subscriber(model, frames, args.seconds / 2, args.fps)
    finally:
        logging.disable(logging.NOTSET)
    return Run(
        model=bundle.model_id,
        machine=ours[precisions[0]].hardware,
        power_mode=sensors.power_mode(),
        source=source,
        frame_size=size,
        input_size=manifest.input_size,
        camera_fps=args.fps,
        broker=broker_name(),
        scored_on=f"{len(samples)} images of {dataset.root.name}" if dataset else None,
        results=results,
    )
