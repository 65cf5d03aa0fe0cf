"""Parses YAML within limits. Aliases let a few lines stand for gigabytes, and deep nesting crashes the C parser."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from hs_jax.core.errors import UserError

MAX_CHARS = 4 << 20  # With every alias written out.
MAX_NESTING = 100
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class _Extent:
    chars: int = 1
    levels: int = 0


def parse_yaml(text: str, where: Path) -> Any:
    try:
        _check_limits(text, where)
        return yaml.load(text, _LOADER) or {}
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # The last three from a wrong !!tag.
        raise UserError(f"{where}: not valid YAML ({' '.join(str(error).split())}).") from error


def _check_limits(text: str, where: Path) -> None:
    """From the stream of events, which is read without recursion and without following an alias."""
    named: dict[str | None, _Extent] = {}
    unclosed: list[tuple[str | None, _Extent]] = [(None, _Extent())]
    for event in yaml.parse(text, _LOADER):
        anchor: str | None = getattr(event, "anchor", None)
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((anchor, _Extent(levels=1)))
            named[anchor] = _Extent(levels=MAX_NESTING + 1)  # Inside itself it would nest without end.
            value = _Extent(chars=0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, value = unclosed.pop()
            named[anchor] = value
        elif isinstance(event, yaml.ScalarEvent):
            value = named[anchor] = _Extent(chars=1 + len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            value = named.get(anchor, _Extent())
        else:
            continue
        _, parent = unclosed[-1]
        parent.chars += value.chars
        parent.levels = max(parent.levels, 1 + value.levels)
        if parent.chars > MAX_CHARS or len(unclosed) - 1 + value.levels > MAX_NESTING:
            assert event.start_mark is not None
            raise UserError(
                f"{where}, line {event.start_mark.line + 1}: with its aliases written out, YAML may have "
                f"{MAX_CHARS >> 20} MB and {MAX_NESTING} levels at most."
            )
