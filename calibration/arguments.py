"""Options that several commands take."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from calibration.errors import LeafscoutError

if TYPE_CHECKING:
    from calibration.dataset import Dataset

DATA_HELP = "a dataset's folder or YAML file: YOLO, Pascal VOC, COCO, LabelMe or class folders"


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help=DATA_HELP)
    add_map_argument(parser)


def add_map_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--map",
        type=_pair,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help='the name to use for a class of the dataset, or "OLD=" to leave the class out; repeatable',
    )


def mapping_from(args: argparse.Namespace) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for old, new in args.map:
        if mapping.setdefault(old, new) != new:
            raise LeafscoutError(f"--map gives {old!r} two names, {mapping[old]!r} and {new!r}. Keep one")
    return mapping


def dataset_from(args: argparse.Namespace, labels: Sequence[str] | None, task: str = "detect") -> "Dataset":
    """The dataset that the options name, with a model's class ids if its labels are given."""
    from calibration.reader import read_dataset

    mapping = mapping_from(args)
    dataset = read_dataset(args.data)
    if labels is None:
        return dataset.renamed(mapping)
    dataset = dataset.for_labels(labels, mapping)
    if task == "detect" and dataset.format == "folders" and dataset.count_objects().any():
        raise LeafscoutError(
            f"{dataset.root} is class folders, which have no boxes to score a detector against. Give a "
            "dataset with boxes, such as the `data` folder of a training run"
        )
    return dataset


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= sys.maxsize:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _pair(text: str) -> tuple[str, str]:
    old, equals, new = text.rpartition("=")
    if not equals or not old.strip():
        raise argparse.ArgumentTypeError(f'{text!r} is not of the form "dataset name=model name"')
    return old.strip(), new.strip()
