"""What the built-in tools share: their schemas' shape, and a way to ask for a missing argument."""

from collections.abc import Mapping
from typing import Any

from hs_jax.core.errors import ToolError
from hs_jax.core.trajectory.messages import ToolSpec

STRING = {"type": "string"}


class MissingArgumentError(ToolError):
    """Holds a parameter's canonical name. The model is told the name that its harness uses."""


def bare_spec(name: str, required: Mapping[str, Any], optional: Mapping[str, Any] | None = None) -> ToolSpec:
    """A spec without descriptions, which the wording supplies."""
    properties = {**required, **(optional or {})}
    return ToolSpec(name, "", {"type": "object", "properties": properties, "required": list(required)})
