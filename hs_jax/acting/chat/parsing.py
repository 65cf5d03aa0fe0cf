"""Reads reasoning, text and `<tool_call>` blocks out of a sampled reply. No input makes it raise."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from hs_jax.core.files.text import LONE_SURROGATE

OPEN, CLOSE = "<tool_call>", "</tool_call>"
THOUGHT, END_OF_THOUGHT = "<think>", "</think>"
REPLY_TAGS = (OPEN, CLOSE, THOUGHT, END_OF_THOUGHT)
MAX_NESTING = 32
MAX_UNPARSED = 64  # Each costs a pass over the text, and a model may repeat the tag to the end of its reply.

_DECODER = json.JSONDecoder(strict=False)  # Models often leave a real newline inside a string.
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class ParsedReply:
    content: str
    reasoning: str
    calls: list[tuple[str, Any]]  # Name and arguments.
    unparsed_calls: int
    in_thought: bool = False  # It ended before its thought did.


class Thought(NamedTuple):
    reasoning: str
    rest: str
    unfinished: bool


def parse_reply(text: str, starts_in_thought: bool = False, has_tools: bool = True) -> ParsedReply:
    """A block that cannot be read stays in the text and is counted; the calls around it still count."""
    reasoning, text, unfinished = split_thought(text, starts_in_thought)
    if not has_tools:  # Then it is text that was asked for, tags and all.
        return ParsedReply(text.strip(), reasoning, [], 0, unfinished)
    prose, calls, unparsed = [], [], 0
    position = 0
    while (start := text.find(OPEN, position)) >= 0:
        body = start + len(OPEN)
        if unparsed < MAX_UNPARSED and (block := _read_block(text, body)):
            prose.append(text[position:start])
            name, arguments, position = block
            calls.append((name, arguments))
        else:
            unparsed += 1
            prose.append(text[position:body])
            position = body
    return ParsedReply("".join([*prose, text[position:]]).strip(), reasoning, calls, unparsed, unfinished)


def opens_a_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(THOUGHT)


def split_thought(text: str, starts_in_thought: bool) -> Thought:
    if not (starts_in_thought or text.lstrip().startswith(THOUGHT)):
        return Thought("", text, False)
    reasoning, end, rest = text.lstrip().removeprefix(THOUGHT).partition(END_OF_THOUGHT)
    return Thought(reasoning.strip(), rest, not end)


def _read_block(text: str, start: int) -> tuple[str, Any, int] | None:
    """The JSON decides where a block ends, so a closing tag inside a string is harmless."""
    try:
        call, end = _DECODER.raw_decode(text, _skip_space(text, start))
    except (ValueError, RecursionError):
        return None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    end = _skip_space(text, end)
    if text.startswith(CLOSE, end):
        end += len(CLOSE)
    elif not (CLOSE.startswith(text[end : end + len(CLOSE)]) or text.startswith(OPEN, end)):
        return None
    arguments = read_arguments(call.get("arguments", call.get("parameters", {})))
    return (call["name"], arguments, end) if _is_storable([call["name"], arguments]) else None


def read_arguments(arguments: Any) -> Any:
    """OpenAI's wire format, and models trained on it, have the arguments as a string of JSON."""
    try:
        inner = _DECODER.decode(arguments) if isinstance(arguments, str) else None
    except (ValueError, RecursionError):
        return arguments
    return inner if isinstance(inner, dict) and _is_storable(inner) else arguments


def _is_storable(value: Any, depth: int = 0) -> bool:
    """False for NaN, infinities, lone surrogates and deep nesting, which JSON readers choke on."""
    if isinstance(value, str):
        return value.isascii() or not LONE_SURROGATE.search(value)
    if isinstance(value, dict | list):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth <= MAX_NESTING and all(_is_storable(item, depth + 1) for item in items)
    return not isinstance(value, float) or math.isfinite(value)


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position
