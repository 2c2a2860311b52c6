"""How each command's cost grows: with ten times the photos or frames, and from 480p to 4K and 12 MP.

Each figure is a whole process with default settings. Fails if a command's time grows faster than its input.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.broker import Mosquitto
from benchmarks.process import LEAFSCOUT, time_process
from benchmarks.scouting import load_photo
from benchmarks.scouting_rows import Pass, Row
from benchmarks.whole_job import write_video
from calibration.arguments import add_data_arguments, dataset_from
from calibration.dataset import Dataset, Sample
from calibration.images import encode_jpeg, read_image
from calibration.writer import write_yolo
from engines import Detector

SIZES = {"480p": (854, 480), "4K": (3840, 2160), "12 MP": (4000, 3000)}
COMMANDS = ("detect", "run", "eval", "build", "check")
FRAMES_PER_PHOTO = 3


class Case(NamedTuple):
    kind: str
    resolution: str
    items: int

    @property
    def pixels(self) -> int:
        return self.items * SIZES[self.resolution][0] * SIZES[self.resolution][1]

    @property
    def name(self) -> str:
        return f"{self.items}-{self.kind}-{self.resolution.replace(' ', '')}"


def cases(photos: int) -> Iterator[Case]:
    """The first of each kind is what the others are compared with."""
    for kind, count, large in (
        ("photos", photos, ["4K", "12 MP"]),
        ("frames", photos * FRAMES_PER_PHOTO, ["4K"]),
    ):
        yield from (Case(kind, "480p", count), Case(kind, "480p", 10 * count))
        yield from (Case(kind, resolution, count) for resolution in large)


def _write_photos(case: Case, dataset: Dataset, out: Path) -> None:
    """A dataset, half training and half validation, with grain so that a JPEG costs what a camera's does."""
    size = SIZES[case.resolution]
    grain = np.random.default_rng(0).integers(0, 8, (size[1], size[0], 3), np.uint8)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:

        def resized(sample: Sample) -> Sample:
            path = Path(folder, sample.image.name).with_suffix(".jpg")
            path.write_bytes(encode_jpeg(cv2.add(cv2.resize(read_image(sample.image), size), grain), 90))
            return replace(sample, image=path)

        splits = {
            split: list(pool.map(resized, random.Random(0).sample(dataset.split(split), case.items // 2)))
            for split in ("train", "val")
        }
        write_yolo(Dataset(Path(folder), dataset.names, splits), out)


def _write_frames(case: Case, dataset: Dataset, out: Path) -> None:
    """A walk along a row of photos."""
    samples = random.Random(0).sample(dataset.split("val"), case.items // 20 + 3)
    photos = [load_photo(sample, dataset.names) for sample in samples]
    row = Row(photos, Pass("walk", 0.02), SIZES[case.resolution])
    out.mkdir()
    write_video(islice(row.frames(), case.items), row.size, out / "row.mp4")


def _commands(case: Case, made: Path, args: argparse.Namespace, url: str, out: Path) -> dict[str, list]:
    source = made / ("images" if case.kind == "photos" else "row.mp4")
    commands: dict[str, list] = {
        "detect": ["detect", args.bundle, source, "--json"],
        "run": ["run", "--model", args.bundle, "--source", source, "--broker", url, "--state-dir", out],
    }
    if case.kind == "photos":
        commands["eval"] = ["eval", args.bundle, "--data", made]
        # A few photos measure INT8's loss too roughly to be held to the usual budget.
        commands["build"] = ["build", args.weights, "--data", made, "--out", out / "a.bundle", "--budget", 50]
        commands["check"] = ["dataset", "check", made, "--json", "--sheet", out / "sheet.jpg"]
    return {name: [LEAFSCOUT, *words] for name, words in commands.items() if name in args.commands}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--weights", type=Path, required=True, help="the checkpoint for `build`")
    add_data_arguments(parser)
    parser.add_argument("--photos", type=int, default=20, help="in the small input")
    parser.add_argument("--commands", nargs="*", choices=COMMANDS, default=COMMANDS)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the inputs here for the next run")
    args = parser.parse_args(argv)
    with Detector(args.bundle) as detector:  # Which leaves it compiled.
        dataset = dataset_from(args, detector.labels)
    smallest: dict[tuple[str, str], tuple[int, float]] = {}
    too_slow = False
    with tempfile.TemporaryDirectory() as folder, Mosquitto(Path(folder, "broker")) as broker:
        inputs = args.keep or Path(folder, "inputs")
        inputs.mkdir(parents=True, exist_ok=True)
        for case in cases(args.photos):
            made, out = inputs / case.name, Path(folder, case.name)
            out.mkdir()
            for name, command in _commands(case, made, args, broker.url, out).items():
                if not made.exists():
                    (_write_photos if case.kind == "photos" else _write_frames)(case, dataset, made)
                cost = time_process(command)
                pixels, seconds = smallest.setdefault((name, case.kind), (case.pixels, cost.seconds))
                growth = {"input_growth": case.pixels / pixels, "time_growth": cost.seconds / seconds}
                too_slow |= growth["time_growth"] > growth["input_growth"]
                figures = {"seconds": cost.seconds, "cpu_seconds": cost.cpu_seconds, "mib": cost.mib} | growth
                rounded = {key: round(value, 1) for key, value in figures.items()}
                print(json.dumps({"command": name, "input": case.name, **rounded}), flush=True)
    return int(too_slow)


if __name__ == "__main__":
    sys.exit(main())
