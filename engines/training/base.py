"""What the recipes of every kind of model have in common."""

from collections.abc import Callable
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, field_validator

from calibration.errors import LeafscoutError

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, le=100_000)]
OnEpoch = Callable[[dict[str, float]], None]


class Diverged(LeafscoutError):
    """The loss is no longer a number. To a search, this is one bad trial and no reason to stop."""


class BaseRecipe(BaseModel):
    """Each key is also a flag of `leafscout train`, and its docstring is the flag's help."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    task: ClassVar[Literal["detect", "classify"]] = "classify"
    named_weights: ClassVar[tuple[str, ...]] = ("none",)  # Any other value of `weights` is a file.

    model: str
    seed: int = Field(0, ge=0, lt=2**31)
    """seeds the weights, the order and the augmentation"""

    @field_validator("teacher", "weights", check_fields=False)
    @classmethod
    def _one_spelling_of_none(cls, value: str) -> str:
        return "none" if value.lower() in ("none", "null", "~", "false") else value

    @field_validator("optimizer", mode="before", check_fields=False)
    @classmethod
    def _in_any_case(cls, value: object) -> object:
        known = {name.lower(): name for name in get_args(cls.model_fields["optimizer"].annotation)}
        return known.get(str(value).lower(), value)

    def unused_keys(self) -> set[str]:
        """The keys that have no effect, given the others."""
        return set()
