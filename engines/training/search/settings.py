"""A recipe's settings, as typed on a command line and as varied by a search."""

import argparse
import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from calibration.errors import LeafscoutError, describe_invalid
from engines.training.base import BaseRecipe
from engines.training.recipe import KINDS

KEYS = sorted({key for kind in KINDS.values() for key in kind.model_fields})


def assignment(text: str) -> tuple[str, str]:
    """KEY=VALUE, where the key may be spelt as `leafscout train` spells its flag."""
    key, equals, value = (part.strip() for part in text.partition("="))
    key = key.lower().replace("-", "_")
    if not equals or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form KEY=VALUE")
    if key not in KEYS:
        likely = difflib.get_close_matches(key, KEYS, 1)
        hint = f"Did you mean {likely[0]}?" if likely else "`leafscout train --help` lists the keys"
        raise argparse.ArgumentTypeError(f"no recipe has a key {key!r}. {hint}")
    # As a list, 0,001 would quietly be 0 and 1.
    if re.search(r"(?<![\w.])0,0\d", value):
        raise argparse.ArgumentTypeError(
            f"{text!r} has a decimal comma. Write numbers with a point, as in 0.001"
        )
    return key, value


def once_each(pairs: Iterable[tuple[str, str]], option: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise LeafscoutError(f"{option} gives {key} twice. Keep one")
    return found


def listed(text: str) -> list[str]:
    return list(dict.fromkeys(value.strip() for value in text.split(",") if value.strip()))


def changed(recipe: BaseRecipe, settings: Mapping[str, Any]) -> BaseRecipe:
    try:
        return type(recipe).model_validate({**recipe.model_dump(), **settings})
    except ValidationError as error:
        raise LeafscoutError(
            f"{describe(settings)} does not fit the recipe: {describe_invalid(error)}"
        ) from None


def has_effect(recipe: BaseRecipe, key: str) -> bool:
    return key in type(recipe).model_fields and key not in recipe.unused_keys()


def essence(recipe: BaseRecipe) -> dict[str, Any]:
    """What decides the trained model. Each machine keeps its start weights in a folder of its own."""
    found = {key: value for key, value in recipe.model_dump().items() if has_effect(recipe, key)}
    return found | ({"weights": Path(found["weights"]).name} if "weights" in found else {})


def show(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def describe(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {show(value)}" for key, value in settings.items()) or "the recipe as it is"


def typed(recipe: BaseRecipe, key: str, values: Sequence[Any]) -> list[Any]:
    """The distinct values as the recipe reads them."""
    return list(dict.fromkeys(getattr(changed(recipe, {key: value}), key) for value in values))


def require_weights(recipe: BaseRecipe) -> None:
    """Before a study records a mistyped name as one of its terms."""
    weights = getattr(recipe, "weights", "none")
    if weights not in recipe.named_weights and not Path(weights).is_file():
        raise LeafscoutError(
            f"weights: {weights} is not a file, nor one of {', '.join(recipe.named_weights)}"
        )
