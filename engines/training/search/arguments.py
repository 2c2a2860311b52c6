"""The options that `tune` and `compare` share."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from calibration.arguments import add_data_arguments, count, dataset_from
from calibration.errors import LeafscoutError
from engines.training.search.settings import assignment

if TYPE_CHECKING:
    from engines.training.search.worker import Training


def add_assignments(parser: argparse.ArgumentParser, flag: str, metavar: str, purpose: str) -> None:
    parser.add_argument(
        flag, type=assignment, action="append", default=[], metavar=metavar, help=f"{purpose}; repeatable"
    )


def add_study_arguments(parser: argparse.ArgumentParser, default_name: str) -> None:
    add = parser.add_argument
    add_data_arguments(parser)
    add_assignments(parser, "--set", "KEY=VALUE", "change a key of the recipe in every run")
    add("--backgrounds", type=Path, metavar="DIR", help="photos with no disease in them, for detectors")
    add("--out", type=Path, metavar="DIR", help=f"for the runs and reports (default: runs/{default_name})")
    add("--storage", metavar="URL", help="postgresql://USER@HOST/DATABASE (default: SQLite, in --out)")
    add("--study", metavar="NAME", help=f"its name in that database (default: {default_name})")
    add("--device", help="cpu, or a GPU's number (default: the first GPU, if any)")
    add("--threads", type=count, metavar="N", help="CPU threads (default: one for each core)")
    add("--json", action="store_true", help="print the report as a JSON line")


@contextmanager
def needing_extras() -> Iterator[None]:
    # Ultralytics would print its own progress, on stdout.
    os.environ["YOLO_VERBOSE"] = "false"
    try:
        yield
    except ModuleNotFoundError as error:
        raise LeafscoutError(f"This needs {error.name}: pip install 'leafscout[train]'") from error


def training_from(args: argparse.Namespace, out: Path) -> "Training":
    from calibration.writer import refuse_inside
    from engines.training.data import read_backgrounds
    from engines.training.search.worker import Training

    dataset = dataset_from(args, None)
    backgrounds = read_backgrounds(args.backgrounds) if args.backgrounds else None
    for source in filter(None, (dataset, backgrounds)):
        refuse_inside(source, out.resolve())
    return Training(dataset, backgrounds, args.device, args.threads)
