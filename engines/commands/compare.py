"""Train a matrix of models, optimisers and seeds, and compare their scores, sizes and latencies.

Run the same command again to resume, or on more machines with --storage to share the work.
"""

import argparse
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from calibration.errors import LeafscoutError
from engines.runtime.arguments import add_engine_arguments
from engines.training.recipe import shipped_recipes
from engines.training.search.arguments import (
    add_assignments,
    add_study_arguments,
    needing_extras,
    training_from,
)
from engines.training.search.settings import listed, once_each, require_weights

if TYPE_CHECKING:
    from calibration.dataset import Dataset
    from engines.training.search.ledger import Ledger
    from engines.training.search.matrix import Matrix

log = logging.getLogger(__name__)

MAX_SEEDS = 100
# The first of each is the default.
METRICS = {"classify": ("accuracy", "fitness"), "detect": ("map50", "map50-95", "fitness")}


def _seeds(text: str) -> list[int]:
    seeds = listed(text.replace(" ", ","))
    if not 0 < len(seeds) <= MAX_SEEDS or not all(it.isdecimal() and int(it) < 2**31 for it in seeds):
        raise argparse.ArgumentTypeError(
            f"{text[:50]!r} is not a list of up to {MAX_SEEDS} seeds, such as 0,1,2"
        )
    return list(dict.fromkeys(map(int, seeds)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipes", nargs="+", metavar="RECIPE", help=f"YAML files, or any of: {', '.join(shipped_recipes())}")
    add_assignments(
        parser, "--vary", "KEY=A,B,C", "train each recipe with each of these, such as optimizer=SGD,Adam"
    )
    add("--seeds", type=_seeds, default=[0, 1, 2], metavar="A,B,C", help="default: 0,1,2")
    add(
        "--metric",
        type=str.lower,
        choices=sorted({name for names in METRICS.values() for name in names}),
        help="what is ranked, tested and plotted (default: accuracy, or map50)",
    )
    add_study_arguments(parser, "compare")
    add_engine_arguments(parser, "int8 where it passes the gate, else fp16")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--train-only", action="store_true", help="leave the measuring to another machine")
    only.add_argument("--measure-only", action="store_true", help="report on the runs that have finished")


def _list_runs(args: argparse.Namespace, matrix: "Matrix", ledger: "Ledger") -> int:
    runs = [
        {"run": cell, "validation": trial.user_attrs.get("row"), "cause": trial.user_attrs.get("cause")}
        for cell, trial in matrix.latest(ledger.trials).items()
    ]
    if args.json:
        print(json.dumps({"v": 1, "runs": runs}))
    failed = sum(bool(it["cause"]) for it in runs)
    log.info(
        "%d runs trained, %d failed. Next: the same command with --measure-only", len(runs) - failed, failed
    )
    return int(failed > 0)


def _report(
    args: argparse.Namespace, matrix: "Matrix", ledger: "Ledger", dataset: "Dataset", out: Path
) -> int:
    from engines.training.data import digest
    from engines.training.search import compare_page, comparison, page
    from engines.training.search.measure import Bench

    if not matrix.latest(ledger.trials):
        raise LeafscoutError(
            f"The study {ledger.name!r} has none of these runs. Give the recipes, --vary, --out and "
            "--storage that trained them, or leave out --measure-only"
        )
    for talker in ("engines.runtime.detector", "engines.builder"):  # They would announce every bundle.
        logging.getLogger(talker).setLevel(logging.WARNING)
    dataset = dataset.for_labels(ledger.terms["the classes"])
    if (photos := digest(dataset, ())) != ledger.terms.get("photos", photos):
        raise LeafscoutError(
            f"{dataset.root} has other train or val photos than these runs were trained on, so its test "
            "split may hold photos that they have seen. Give a whole copy of that dataset, or score a "
            "bundle on this one with `leafscout eval`"
        )
    bench = Bench(ledger.study, dataset, matrix.entries[0].recipe.task, out, args.precision, args.backend)
    with ledger.alone_on_this_machine():
        report = comparison.compare(matrix, ledger.trials, bench, args.metric.replace("-", "_"))
    page.publish(out, f"Comparison on {report['dataset']}", report, compare_page.sections(report), args.json)
    return int(any(len(entry["runs"]) < len(matrix.seeds) for entry in report["entries"]))


def run(args: argparse.Namespace) -> int:
    out = (args.out or Path("runs", "compare")).expanduser()
    with needing_extras():
        from engines.training.data import digest
        from engines.training.search.ledger import open_ledger
        from engines.training.search.matrix import Matrix, entries
        from engines.training.search.worker import Worker

        axes = {key: listed(text) for key, text in once_each(args.vary, "--vary").items()}
        found = entries(args.recipes, once_each(args.set, "--set"), axes)
        metrics = METRICS[found[0].recipe.task]
        args.metric = args.metric or metrics[0]
        if args.metric not in metrics:
            raise LeafscoutError(f"These models have no {args.metric}. Choose from: {', '.join(metrics)}")
        for entry in [] if args.measure_only else found:
            require_weights(entry.recipe)
        training = training_from(args, out)
        with open_ledger(args.storage, out, args.study or "compare") as ledger:
            ledger.agree({"the command": "compare"})
            matrix = Matrix(found, args.seeds, ledger.trials)
            if not args.measure_only:
                data = {"data": training.digest(), "the classes": list(training.dataset.names)}
                # Without the backgrounds too, which a machine that only measures does not have.
                ledger.agree(data | {"photos": digest(training.dataset, ())} | matrix.terms())
                log.info("Comparing %d entries over %d seeds", len(found), len(args.seeds))
                Worker(ledger, matrix, training, out).work()
            if args.train_only:
                return _list_runs(args, matrix, ledger)
            return _report(args, matrix, ledger, training.dataset, out)
