"""What a syntax is, and the reading of JSON that all of them need. No input makes a reader raise."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hs_jax.core.files.text import LONE_SURROGATE
from hs_jax.core.trajectory.messages import ToolSpec

OPEN, CLOSE = "<tool_call>", "</tool_call>"
MAX_NESTING = 32

_DECODER = json.JSONDecoder(strict=False)  # Models often leave a real newline inside a string.
_SPACE = re.compile(r"\s*")


class Block(NamedTuple):
    name: str
    arguments: Any
    end: int


@dataclass(frozen=True)
class ToolSyntax:
    name: str  # As workdirs store it.
    opener: Callable[[Sequence[ToolSpec]], re.Pattern[str]]  # Finds each attempt at a call, well formed or not.
    read: Callable[[str, int, Sequence[ToolSpec]], Block | None]  # From the start of an attempt. None if malformed.
    sign: str = ""  # A template of this syntax writes it for a call of `probe`, and no other template does.
    end_of_call: str = ""  # A stop token that models write in place of the template's end of turn.
    # From just inside a malformed call: whether the next attempt may be part of one of its values.
    quotes_a_call: Callable[[str, int], bool] | None = None


def read_json_call(text: str, start: int) -> Block | None:
    """The JSON decides where a call ends, so a tag inside a string is harmless."""
    try:
        call, end = _DECODER.raw_decode(text, skip_space(text, start))
    except (ValueError, RecursionError):
        return None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = read_arguments(call.get("arguments", call.get("parameters", {})))
    return Block(call["name"], arguments, end) if is_storable([call["name"], arguments]) else None


def read_arguments(arguments: Any) -> Any:
    """OpenAI's wire format, and models trained on it, have the arguments as a string of JSON."""
    inner = json_or_text(arguments) if isinstance(arguments, str) else None
    return inner if isinstance(inner, dict) else arguments


def json_or_text(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError):
        return text
    return value if is_storable(value) else text


def closed(text: str, block: Block) -> Block | None:
    """With its closing tag, which may be missing where the reply ends or the next call begins."""
    end = skip_space(text, block.end)
    if text.startswith(CLOSE, end):
        return block._replace(end=end + len(CLOSE))
    is_whole = CLOSE.startswith(text[end : end + len(CLOSE)]) or text.startswith(OPEN, end)
    return block._replace(end=end) if is_whole else None


def is_storable(value: Any, depth: int = 0) -> bool:
    """False for NaN, infinities, lone surrogates and deep nesting, which JSON readers choke on."""
    if isinstance(value, str):
        return value.isascii() or not LONE_SURROGATE.search(value)
    if isinstance(value, dict | list):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth <= MAX_NESTING and all(is_storable(item, depth + 1) for item in items)
    return not isinstance(value, float) or math.isfinite(value)


def skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position
