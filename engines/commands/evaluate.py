"""Score a bundle on labelled photos. A classifier is scored on class folders, or on the crops of boxes."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from calibration.arguments import add_data_arguments, dataset_from
from calibration.classes import ClassifierScores
from calibration.errors import LeafscoutError
from calibration.scoring import SMALL_SIDE, Scores
from engines.runtime.arguments import add_model_arguments
from engines.runtime.bundle import Bundle
from engines.runtime.detector import Detector
from engines.runtime.evaluate import SCORING_CONF, default_split, measure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_data_arguments(parser)
    parser.add_argument("--split", help="train, val or test; default: val, or all of a set that is not split")
    parser.add_argument(
        "--small",
        type=float,
        default=100 * SMALL_SIDE,
        metavar="PERCENT",
        help="a box is small if it covers less than a square this percentage of the photo's side; "
        "default: %(default)g",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON line")


def _rows(heads: Sequence[str], rows: Sequence[tuple[Any, ...]]) -> list[str]:
    """Each row is a name, a count and its figures."""
    width = max(len(name) for name, *_ in [("class",), *rows])
    lines = [f"{'class':{width}}{''.join(f'{head:>10}' for head in heads)}"]
    for name, number, *figures in rows:
        shown = (f"{figure:10.3f}" if number else f"{'-':>10}" for figure in figures)
        lines.append(f"{name:{width}}{number:10}{''.join(shown)}")
    return [*lines, ""]


def _detector_table(scores: Scores) -> list[str]:
    total = sum(it.objects for it in scores.classes)
    rows = [
        (it.name, it.objects, it.precision, it.recall, it.f1, it.ap50, it.ap50_95, it.threshold)
        for it in scores.classes
    ]
    means = ("all", total, scores.precision, scores.recall, scores.f1, scores.map50, scores.map50_95)
    lines = _rows(("objects", "P", "R", "F1", "mAP50", "mAP50-95", "threshold"), [*rows, means])
    if total:
        lines.append(f"Fitness (0.45 P + 0.45 R + 0.1 mAP50): {scores.fitness:.3f}")
    if scores.small_recall is not None:
        lines.append(f"Recall on {scores.small_objects} small objects: {scores.small_recall:.3f}")
    if scores.backgrounds:
        lines.append(
            f"Photos with no object that were flagged: {scores.false_alarms} of {scores.backgrounds}"
        )
    return lines


def _classifier_table(scores: ClassifierScores) -> list[str]:
    rows = [
        (it.name, it.objects, it.precision, it.recall, it.f1, it.threshold, it.recall_at_threshold)
        for it in scores.classes
    ]
    means = ("all", scores.images, scores.precision, scores.recall, scores.f1)
    return [
        *_rows(("images", "P", "R", "F1", "threshold", "R at it"), [*rows, means]),
        f"Accuracy: {scores.accuracy:.4f} ({scores.confusion.trace()} of {scores.images})",
    ]


def _table(scores: Scores | ClassifierScores) -> list[str]:
    lines = _detector_table(scores) if isinstance(scores, Scores) else _classifier_table(scores)
    names = [*(it.name for it in scores.classes), "background"][: len(scores.confusion)]
    width = max(map(len, names))
    lines += ["", "Confusion (rows are true, columns predicted)"]
    lines.append(" " * (width + 4) + "".join(f"{column:6}" for column in range(len(names))))
    for index, (name, counts) in enumerate(zip(names, scores.confusion, strict=True)):
        lines.append(f"{index:3} {name:{width}}{''.join(f'{number:6}' for number in counts)}")
    return lines


def run(args: argparse.Namespace) -> int:
    if not 0 < args.small <= 100:
        raise LeafscoutError(f"--small is a percentage, above 0 and up to 100, not {args.small:g}")
    bundle = Bundle.load(args.bundle)
    task = bundle.manifest.task
    dataset = dataset_from(args, bundle.manifest.labels, task)
    split = args.split or default_split(dataset)
    samples = dataset.split(split)
    with Detector(bundle, args.precision, backend=args.backend, conf=SCORING_CONF) as detector:
        scores = measure(detector, samples, args.small / 100).scores
    if args.json:
        about = {"model": bundle.model_id, "inference": detector.precision, "backend": detector.backend}
        about |= {"small_percent": args.small} if task == "detect" else {}
        print(json.dumps({"v": 1, **about, "task": task, "split": split, **scores.as_dict()}))
    else:
        cropped = task == "classify" and dataset.format != "folders"
        shown = f"the crops of {scores.images} boxes in {len(samples)}" if cropped else scores.images
        print(f"{bundle.model_id} in {detector.precision}, on {shown} images ({split})\n")
        print("\n".join(_table(scores)))
    return 0
