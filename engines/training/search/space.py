"""What a search varies: the tomato paper's settings, or the user's."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from calibration.errors import LeafscoutError
from engines.training.base import BaseRecipe
from engines.training.search.settings import changed, has_effect, listed, require_weights, typed

log = logging.getLogger(__name__)

PAPER_FACTORS = {
    "batch": "8,16,24,32,48,64,72,80,88",
    "optimizer": "SGD,Adam,Adamax,AdamW,NAdam,RAdam",
    "lr": "0.0001,0.0005,0.001,0.005,0.01,0.05",
    "weight_decay": "0.00001,0.00005,0.0001,0.0005,0.001,0.005,0.01,0.05",
    "momentum": "0.859,0.885,0.911,0.937,0.963,0.989",
    "dropout": "0,0.1,0.3,0.5,0.7",
}
# The paper's 100 to 400, as multiples of the recipe's own.
PAPER_EPOCHS = (1, 1.5, 2, 2.5, 3, 3.5, 4)
PAPER_SPACE = {
    "batch": "24,80,96,128",
    "lr": "1e-4..1e-2:log",
    "weight_decay": "1e-5..1e-3:log",
    "momentum": "0.8..0.99",
}
_RANGE = re.compile(r"([^,]+?)\s*\.\.\s*([^,/]+?)\s*(:\s*log)?", re.IGNORECASE)


def _useful(recipe: BaseRecipe, given: Mapping[str, str], skipped: set[str]) -> dict[str, str]:
    for key in given:
        if key in ("seed", "fitness"):
            raise LeafscoutError(
                f"A search cannot vary {key}. `leafscout compare --seeds` tries several seeds"
            )
        if not has_effect(recipe, key) and key not in skipped:
            log.info("Skipping %s, which has no effect on this %s recipe", key, recipe.model)
            skipped.add(key)
    return {key: text for key, text in given.items() if key not in skipped}


def _values(recipe: BaseRecipe, key: str, text: str, strict: bool) -> list[Any]:
    if strict:
        if not (values := typed(recipe, key, listed(text))):
            raise LeafscoutError(f"{key}={text} lists no values")
        for value in values:
            require_weights(changed(recipe, {key: value}))
        return values
    values = []
    for value in listed(text):
        # The paper has optimisers that a classifier's recipe lacks.
        with suppress(LeafscoutError):
            values += typed(recipe, key, [value])
    return list(dict.fromkeys(values))


def factors(recipe: BaseRecipe, given: Mapping[str, str], skipped: set[str]) -> dict[str, list[Any]]:
    """Each factor's levels, in the order of trying. Adds to `skipped` the keys that have no effect."""
    epochs = ",".join(str(round(getattr(recipe, "epochs", 1) * times)) for times in PAPER_EPOCHS)
    wanted = _useful(recipe, given or {**PAPER_FACTORS, "epochs": epochs}, skipped)
    if ranges := [key for key, text in wanted.items() if _RANGE.fullmatch(text)]:
        raise LeafscoutError(f"--factor {ranges[0]} takes a list such as A,B,C. A range belongs to --space")
    return {key: _values(recipe, key, text, bool(given)) for key, text in wanted.items()}


def space(recipe: BaseRecipe, given: Mapping[str, str], skipped: set[str]) -> dict[str, BaseDistribution]:
    return {
        key: _range(recipe, key, *match.groups())
        if (match := _RANGE.fullmatch(text))
        else CategoricalDistribution(_values(recipe, key, text, bool(given)))
        for key, text in _useful(recipe, given or PAPER_SPACE, skipped).items()
    }


def _range(recipe: BaseRecipe, key: str, start: str, end: str, logarithmic: str | None) -> BaseDistribution:
    field = type(recipe).model_fields[key]
    if field.annotation not in (int, float):
        raise LeafscoutError(f"{key} is not a number, so --space takes a list for it, such as A,B,C")
    ends = typed(recipe, key, [start, end])
    step = next((rule.multiple_of for rule in field.metadata if hasattr(rule, "multiple_of")), 1)
    if logarithmic and (min(ends) <= 0 or step != 1):
        raise LeafscoutError(f"{key} from {start} to {end} cannot be on a log scale. Leave out :log")
    if field.annotation is int:
        return IntDistribution(min(ends), max(ends), bool(logarithmic), step)
    return FloatDistribution(min(ends), max(ends), bool(logarithmic))
