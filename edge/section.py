"""The base of every part of the configuration file."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )
