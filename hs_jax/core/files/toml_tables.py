"""The TOML files that users write: agents' definitions, the wording of tools, and Harbor's tasks."""

import tomllib
from pathlib import Path
from typing import Any

import pydantic

from hs_jax.core.errors import UserError, did_you_mean
from hs_jax.core.files.text import read_text

MAX_BYTES = 1 << 20


class Table(pydantic.BaseModel):
    """Refuses a key that it does not know."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and (unknown := [key for key in given if key not in cls.model_fields]):
            hint = did_you_mean(unknown[0], cls.model_fields)
            raise ValueError(f"{unknown[0]} is unknown.{hint} The keys are {', '.join(cls.model_fields)}")
        return given


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, MAX_BYTES))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply.") from error
