"""Train a detector or a classifier from a recipe.

Run the same command again to resume after a stop or a crash.
"""

import argparse
import json
import logging
import os
import shlex
from pathlib import Path

from calibration.arguments import add_data_arguments, dataset_from
from calibration.errors import LeafscoutError
from engines.training.recipe import KINDS, find_recipe, load_recipe, shipped_recipes

log = logging.getLogger(__name__)

_KEYS = {key: field for kind in KINDS.values() for key, field in kind.model_fields.items()}
_SCORES = {"accuracy": "accuracy", "precision": "P", "recall": "R", "map50": "mAP50", "map50-95": "mAP50-95"}


class _PrintRecipe(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: object, name: object, *__: object) -> None:
        print(find_recipe(str(name)).read_text(encoding="utf-8"), end="")
        parser.exit()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shipped = shipped_recipes()
    parser.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or one of: {', '.join(shipped)}")
    add_data_arguments(parser)
    parser.add_argument("--backgrounds", type=Path, metavar="DIR", help="healthy photos, for a detector")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run's folder (default: runs/RECIPE)")
    parser.add_argument("--device", help="cpu, or a GPU's number (default: the first GPU, if any)")
    parser.add_argument("--threads", type=int, metavar="N", help="CPU threads (default: one for each core)")
    parser.add_argument("--json", action="store_true", help="print the result as a JSON line")
    parser.add_argument(
        "--print", action=_PrintRecipe, choices=shipped, metavar="RECIPE", help="print a recipe, to copy it"
    )
    keys = parser.add_argument_group("the recipe's keys, which these flags override")
    for key, field in _KEYS.items():
        flag = f"--{key.replace('_', '-')}"
        if field.annotation is bool:
            keys.add_argument(flag, action=argparse.BooleanOptionalAction, help=_help(key))
        else:
            keys.add_argument(flag, metavar="X", help=_help(key))


def _help(key: str) -> str:
    """What a key means, to each kind of recipe that has it."""
    meanings: dict[str, list[str]] = {}
    for name, kind in KINDS.items():
        if field := kind.model_fields.get(key):
            meanings.setdefault(field.description or name, []).append(name)
    return " ".join(f"[{', '.join(names)}] {meaning}" for meaning, names in meanings.items())


def run(args: argparse.Namespace) -> int:
    path = find_recipe(args.recipe)
    flags = {key: value for key in _KEYS if (value := getattr(args, key)) is not None}
    recipe = load_recipe(path, flags)
    dataset = dataset_from(args, None)
    out = args.out or Path("runs", path.stem)

    # Ultralytics would print its own progress, on stdout.
    os.environ["YOLO_VERBOSE"] = "false"
    try:
        from engines.training.data import read_backgrounds
        from engines.training.hardware import choose_hardware
        from engines.training.run import train
    except ModuleNotFoundError as error:
        raise LeafscoutError(f"Training needs {error.name}: pip install 'leafscout[train]'") from error

    backgrounds = read_backgrounds(args.backgrounds) if args.backgrounds else None
    hardware = choose_hardware(args.device, args.threads, getattr(recipe, "bfloat16", False))
    best = train(recipe, dataset, backgrounds, hardware, out)
    weights = out / "weights" / "best.pt"
    summary = ", ".join(f"{name} {best[key]:.3f}" for key, name in _SCORES.items() if key in best)
    log.info("Best on validation: epoch %d, with %s", best["epoch"], summary)
    if recipe.task == "detect":
        data = [out / "data"]
    else:
        data = [args.data, *(f"--map={old}={new}" for old, new in args.map)]
    build = ["leafscout", "build", weights, "--data", *data, "--out", out / f"{path.stem}.bundle"]
    log.info("Next: %s", shlex.join(map(str, build)))
    if args.json:
        print(json.dumps({"weights": str(weights), **best}))
    return 0
