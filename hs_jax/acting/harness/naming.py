"""Component T: the same tools under plain names, meaningful aliases or opaque identifiers."""

from collections.abc import Mapping, Sequence
from typing import Any

from hs_jax.acting.harness.tools.schema import STRING, bare_spec
from hs_jax.core.errors import UserError
from hs_jax.core.protocols import ShownTool, Tool
from hs_jax.core.seeds import derive_seed
from hs_jax.core.trajectory.messages import ToolSpec


def show_tools(
    tools: Sequence[Tool], level: int, wording: Mapping[str, Any], rename_parameters: bool
) -> tuple[ShownTool, ...]:
    shown = [
        _show(tool.spec, tool, wording.get("tools", {}).get(tool.spec.name, {}), level, rename_parameters)
        for tool in tools
    ]
    if level == 0 or not tools:  # Distractors alone would distract from nothing.
        return tuple(shown)
    for name, entry in wording.get("distractors", {}).items():
        spec = bare_spec(name, required=dict.fromkeys(entry.get("parameters", {}), STRING))
        shown.append(_show(spec, None, entry, level, rename_parameters))
    _require_distinct([tool.spec.name for tool in shown])
    # Sorted, so that position does not give the distractors away, and every episode shares one prefix.
    return tuple(sorted(shown, key=lambda tool: tool.spec.name))


def _show(
    spec: ToolSpec, tool: Tool | None, entry: Mapping[str, Any], level: int, rename_parameters: bool
) -> ShownTool:
    names, properties = {}, {}
    for position, (name, schema) in enumerate(spec.parameters.get("properties", {}).items(), start=1):
        words = entry.get("parameters", {}).get(name, {})
        names[name] = _name(name, words, level if rename_parameters else 0, opaque=f"p{position}")
        properties[names[name]] = schema | {key: words[key] for key in words if key == "description"}
    _require_distinct(list(names.values()))
    required = [names[name] for name in spec.parameters.get("required", [])]
    shown = ToolSpec(
        name=_name(spec.name, entry, level, opaque=f"fn_{derive_seed(spec.name) % 16**5:05x}"),
        description=entry.get("description", spec.description),
        parameters=spec.parameters | {"properties": properties, "required": required},
    )
    return ShownTool(shown, tool, {alias: name for name, alias in names.items()})


def _name(plain: str, words: Mapping[str, Any], level: int, opaque: str) -> str:
    """A tool that the wording does not know keeps its name at T1, and gets a made-up one at T2."""
    return str([plain, *words.get("names", [plain, opaque])][level])


def _require_distinct(names: Sequence[str]) -> None:
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"harnesses.wording: tools.toml gives the name {twice[0]} twice.")
