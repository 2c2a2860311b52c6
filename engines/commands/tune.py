"""Search for a recipe's best settings, on the validation split.

Run the same command again to resume, or on more machines with --storage to share the work.
"""

import argparse
import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from calibration.arguments import count
from calibration.errors import LeafscoutError
from calibration.files import as_text, write_atomically
from engines.training.base import BaseRecipe
from engines.training.recipe import find_recipe, load_recipe, shipped_recipes
from engines.training.search.arguments import (
    add_assignments,
    add_study_arguments,
    needing_extras,
    training_from,
)
from engines.training.search.settings import changed, essence, once_each, require_weights

if TYPE_CHECKING:
    from engines.training.search.tuning import Tuning

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help=f"a YAML file, or one of: {', '.join(shipped_recipes())}")
    add(
        "--method",
        type=str.lower,
        choices=("paper", "ofat", "random", "tpe"),
        default="paper",
        help="paper (the default) is ofat, one factor at a time, and then random; tpe also prunes",
    )
    add("--trials", type=count, default=100, metavar="N", help="random or TPE samples (default: %(default)s)")
    add_assignments(parser, "--factor", "KEY=A,B,C", "a factor and its levels, in place of the paper's")
    add_assignments(
        parser, "--space", "KEY=RANGE", "LOW..HIGH, LOW..HIGH:log or A,B,C, in place of the paper's"
    )
    add_study_arguments(parser, "tune-RECIPE")
    add("--report-only", action="store_true", help="report on the trials so far, and train nothing")


def _plan(args: argparse.Namespace, recipe: BaseRecipe, skipped: set[str]) -> "Tuning":
    from engines.training.search import space, tuning

    factors, ranges = once_each(args.factor, "--factor"), once_each(args.space, "--space")
    stepwise, sampling = args.method in ("paper", "ofat"), args.method != "ofat"
    if (factors and not stepwise) or (ranges and not sampling):
        raise LeafscoutError(f"--method {args.method} does not use {'--factor' if sampling else '--space'}")
    # What the user has set stays set, so the paper's search leaves it alone.
    fixed = {key for key, _ in args.set} - {*factors, *ranges}
    levels = space.factors(recipe, factors, skipped) if stepwise else {}
    drawn = space.space(recipe, ranges, skipped) if sampling else {}
    plan = tuning.Tuning(
        recipe,
        {key: values for key, values in levels.items() if key not in fixed},
        {key: distribution for key, distribution in drawn.items() if key not in fixed},
        "tpe" if args.method == "tpe" else "random",
        args.trials,
    )
    if not plan.factors and not plan.space:
        raise LeafscoutError("Nothing is left to search. Name keys of the recipe with --factor or --space")
    return plan


def _hand_over(args: argparse.Namespace, out: Path, baseline: BaseRecipe, best: BaseRecipe) -> None:
    command: list[object] = ["leafscout", "compare"]
    for name, recipe in (("baseline", baseline), ("best", best)):
        command.append(path := out / f"{name}.yaml")
        write_atomically(path, yaml.safe_dump(recipe.model_dump(), sort_keys=False).encode())
    if best == baseline:
        log.info("No trial beat the recipe as it is")
        return
    command += ["--data", args.data, *(f"--map={old}={new}" for old, new in args.map)]
    command += ["--backgrounds", args.backgrounds] if args.backgrounds else []
    command += ["--out", out / "check"]
    log.info("To see whether its lead holds on the test split: %s", shlex.join(map(str, command)))


def run(args: argparse.Namespace) -> int:
    path = find_recipe(args.recipe)
    recipe = load_recipe(path, once_each(args.set, "--set"))
    require_weights(recipe)
    if recipe.task == "detect":
        # The epoch is then picked by the same measure as the trial.
        recipe = changed(recipe, {"fitness": "precision-recall"})
    if getattr(recipe, "score_test", False):
        log.info("Leaving score_test off: a search does not look at the test split")
        recipe = changed(recipe, {"score_test": False})
    name = as_text(f"tune-{path.stem}")
    out = (args.out or Path("runs", name)).expanduser()
    with needing_extras():
        from optuna.distributions import distribution_to_json

        from engines.training.search import page, tune_page
        from engines.training.search.ledger import open_ledger
        from engines.training.search.tuning import best_of
        from engines.training.search.worker import Worker

        skipped: set[str] = set()
        plan = _plan(args, recipe, skipped)
        training = training_from(args, out)
        terms = {
            "the command": "tune",
            "the recipe": essence(recipe),
            "data": training.digest(),
            "--method": args.method,
            "--factor": [list(factor) for factor in plan.factors.items()],
            "--space": {key: distribution_to_json(it) for key, it in plan.space.items()},
        }
        with open_ledger(args.storage, out, args.study or name) as ledger:
            if args.report_only and not ledger.trials:
                raise LeafscoutError(f"The study {ledger.name!r} has no trials. Leave out --report-only")
            ledger.agree(terms)
            if not args.report_only:
                steps = sum(map(len, plan.factors.values()))
                log.info("Searching in up to %d trials", 1 + steps + plan.samples * bool(plan.space))
                Worker(ledger, plan, training, out, plan.pruner(), tidy=True).work()
            trials = ledger.trials
    about = {
        "recipe": as_text(path.stem),
        "task": recipe.task,
        "dataset": as_text(training.dataset.root.name),
    }
    report = tune_page.summarise(plan, trials, {**about, "method": args.method, "skipped": sorted(skipped)})
    page.publish(out, f"{about['recipe']}: search", report, tune_page.sections(report), args.json)
    if (best := best_of(trials)) is None:
        raise LeafscoutError(f"No trial has been completed. See {out / 'report.html'} for each one's state")
    log.info("The best recipe is %s, and its run is %s", out / "best.yaml", out / plan.folder(best))
    _hand_over(args, out, recipe, plan.recipe(best))
    return 0
