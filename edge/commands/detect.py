"""Find disease in photos, folders, videos or a camera.

Infers every frame, and prints the results in the order of the inputs. An input that cannot be read is named,
the others still run, and the exit status is 1.
"""

import argparse
import json
import logging
import signal
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from calibration.arguments import count
from edge.detect.inputs import Inputs, Item
from edge.detect.remarks import Remarks, in_words, remarker
from edge.detect.saving import Saver
from engines import Detections, Detector
from engines.runtime.arguments import add_model_arguments
from engines.runtime.tiling import TILE_MODES, TiledDetector

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("inputs", metavar="INPUT", nargs="+", help="a photo, a folder of photos, a video or a camera")
    add("--conf", metavar="C", type=float, help="the lowest score to report, 0 to 1 (default: the bundle's)")
    add(
        "--tile",
        choices=TILE_MODES,
        default="auto",
        help="auto tiles 6 megapixels and more, unless a close-up",
    )
    add("--second-opinion", metavar="BUNDLE", help="a classifier that judges each box as well")
    add("--severity", action="store_true", help="give each box the diseased share of its leaf")
    add("--max-frames", metavar="N", type=count, help="stop each input after this many frames")
    add("--json", action="store_true", help="print one JSON line for each frame")
    add("--save", metavar="DIR", type=Path, help="write annotated photos and videos to this folder")


def run(args: argparse.Namespace) -> int:
    folder = args.save and args.save.expanduser()
    with ExitStack() as stack:
        # Stopping unwinds as Ctrl-C does, so that a video is left playable.
        stack.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        inputs = stack.enter_context(closing(Inputs(args.inputs, args.max_frames, skip=folder)))
        if not inputs:
            return 1
        saver = folder and stack.enter_context(closing(Saver(folder, args.inputs)))
        detector = stack.enter_context(
            Detector(args.bundle, args.precision, backend=args.backend, conf=args.conf)
        )
        remark = stack.enter_context(remarker(detector, args.second_opinion, args.severity))
        tally = _Tally()
        interrupted = False
        try:
            for item, found in _infer(TiledDetector(detector, args.tile), inputs):
                remarks = remark(item.frame.image, found)
                if saver:
                    saver.add(item, found, remarks)
                tally.add(found)
                _print(item, found, remarks, args.json)
        except KeyboardInterrupt:
            interrupted = True
    log.info("%s", tally.summary(f"{detector.backend}, {detector.precision}"))
    if inputs.dropped:
        log.info("The camera gave %s more than could be inferred", _counted(inputs.dropped, "frame"))
    if saver:
        log.info("Saved %s in %s", _counted(saver.files, "file"), folder)
    if inputs.failures:
        log.error("%s could not be read in full: see above", _counted(inputs.failures, "input"))
    return 130 if interrupted else int(inputs.failures > 0)


def _infer(detector: TiledDetector, items: Iterable[Item]) -> Iterator[tuple[Item, Detections]]:
    """One stream for all the inputs, so that the pipeline stays full from one file to the next."""
    waiting: deque[Item] = deque()

    def images() -> Iterator[np.ndarray]:
        for item in items:
            waiting.append(item)
            yield item.frame.image

    for found in detector.stream(images()):
        yield waiting.popleft(), found


def _print(item: Item, found: Detections, remarks: Remarks, as_json: bool) -> None:
    if as_json:
        record = found.as_record(item.name, item.index)
        record["detections"] = [row | more for row, more in zip(record["detections"], remarks, strict=True)]
        print(json.dumps(record), flush=True)
        return
    is_photo = item.frame.photo is not None
    if not is_photo and not len(found):
        return
    lines = [item.name if is_photo else f"{item.name}, frame {item.index}"]
    width = max(map(len, found.names))
    for label, score, (x1, y1, x2, y2), more in zip(
        found.labels, found.scores, found.xyxy, remarks, strict=True
    ):
        place = f"at {x1:.0f},{y1:.0f} to {x2:.0f},{y2:.0f}"
        lines.append(f"  {label:<{width}}  {score:.2f}  {place}{in_words(more)}")
    if not len(found):
        lines.append("  nothing found")
    # A file's name may hold control characters, or bytes that are not text.
    print("\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in lines), flush=True)


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


class _Tally:
    def __init__(self) -> None:
        self._started_s = time.monotonic()
        self._frames = 0
        self._labels: Counter[str] = Counter()

    def add(self, found: Detections) -> None:
        self._frames += 1
        self._labels.update(found.labels)

    def summary(self, engine: str) -> str:
        seconds = time.monotonic() - self._started_s
        labels = ", ".join(f"{number} {label}" for label, number in self._labels.most_common())
        return (
            f"{_counted(self._frames, 'frame')} in {seconds:.2f} s ({self._frames / seconds:.1f} a second; "
            f"{engine}): {labels or 'nothing found'}"
        )
