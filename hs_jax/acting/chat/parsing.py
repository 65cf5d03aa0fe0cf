"""Reads reasoning, text and tool calls out of a sampled reply. No input makes it raise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hs_jax.acting.chat.syntax.hermes import HERMES
from hs_jax.acting.chat.syntax.reading import CLOSE, OPEN, ToolSyntax
from hs_jax.core.trajectory.messages import ToolSpec

THOUGHT, END_OF_THOUGHT = "<think>", "</think>"
REPLY_TAGS = (OPEN, CLOSE, THOUGHT, END_OF_THOUGHT)
MAX_UNPARSED = 64  # Each costs a pass over the text, and a model may repeat the tag to the end of its reply.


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


def parse_reply(
    text: str,
    starts_in_thought: bool = False,
    has_tools: bool = True,
    syntax: ToolSyntax = HERMES,
    tools: Sequence[ToolSpec] = (),
) -> ParsedReply:
    """A block that cannot be read stays in the text and is counted; the calls around it still count."""
    reasoning, text, unfinished = split_thought(text, starts_in_thought)
    if not has_tools:  # Then it is text that was asked for, tags and all.
        return ParsedReply(text.strip(), reasoning, [], 0, unfinished)
    prose, calls, unparsed = [], [], 0
    text, opener, position = text.lstrip(), syntax.opener(tools), 0
    while attempt := opener.search(text, position):
        if unparsed < MAX_UNPARSED and (block := syntax.read(text, attempt.start(), tools)):
            prose.append(text[position : attempt.start()])
            name, arguments, position = block
            calls.append((name, arguments))
        else:
            unparsed += 1
            prose.append(text[position : attempt.end()])
            position = attempt.end()
            if syntax.quotes_a_call and syntax.quotes_a_call(text, position):
                break  # Where the quotation ends cannot be known, and it must not run.
    return ParsedReply("".join([*prose, text[position:]]).strip(), reasoning, calls, unparsed, unfinished)


def opens_a_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(THOUGHT)


def split_thought(text: str, starts_in_thought: bool) -> Thought:
    if not (starts_in_thought or text.lstrip().startswith(THOUGHT)):
        return Thought("", text, False)
    reasoning, end, rest = text.lstrip().removeprefix(THOUGHT).partition(END_OF_THOUGHT)
    return Thought(reasoning.strip(), rest, not end)
