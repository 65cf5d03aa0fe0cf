"""Finds where a request hangs in the tree of earlier calls, by its messages alone."""

import dataclasses
import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from hs_jax.core.trajectory.messages import Message, Reply, ToolSpec
from hs_jax.core.trajectory.tree import Call, CallRole, Tokens

_PUNCTUATION = re.compile(r"[\W_]")


class PrefillError(ValueError):
    """A request ends with the assistant's message, as if the model could go on with it."""


class Place(NamedTuple):
    parent: int | None
    follows: int | None
    added: tuple[Message, ...]
    tools: tuple[ToolSpec, ...]

    def call(self, role: CallRole, reply: Reply, tokens: Tokens | None = None) -> Call:
        return Call(self.parent, role, self.added, reply, self.tools, tokens, self.follows)


class Likeness(IntEnum):
    """How surely a message is the echo of an earlier one. Clients rewrite what they send back."""

    NONE = 0
    CALLS_DELETED = 1  # As clients do with a call to an unknown tool.
    REASONING_DROPPED = 2
    SAME = 3


def call_id(reply_number: int, index: int) -> str:
    """Letters and digits only: some clients strip punctuation from the ids that they echo."""
    return f"call{reply_number}x{index}"


def likeness(echo: Message, original: Message) -> Likeness:
    if echo == original:
        return Likeness.SAME
    if echo.role != "assistant" or original.role != "assistant":
        return Likeness.NONE
    if ids := _ids(echo):  # Text and arguments may have been edited, and some of the calls deleted.
        return Likeness.SAME if ids <= _ids(original) else Likeness.NONE
    # Replies that were cut off while thinking differ in nothing but their reasoning.
    if echo.content.strip() != original.content.strip() or echo.reasoning.strip() not in ("", original.reasoning):
        return Likeness.NONE
    if _requests(echo) == _requests(original):
        return Likeness.SAME if echo.reasoning.strip() == original.reasoning else Likeness.REASONING_DROPPED
    return Likeness.CALLS_DELETED if not echo.tool_calls and echo.content.strip() else Likeness.NONE


def find_reply(calls: Sequence[Call], echo: Message) -> int | None:
    """The call whose reply `echo` is most like, and of those the latest."""
    if echo.role != "assistant" or not calls:
        return None
    best, index = max((likeness(echo, call.reply.message), index) for index, call in enumerate(calls))
    return index if best else None


def place(calls: Sequence[Call], messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Place:
    """The parent is the call whose history is the longest prefix of `messages`."""
    matches: dict[int | None, tuple[int, int]] = {None: (0, 0)}  # The messages covered, and their total likeness.
    answered: dict[int, int] = {}  # By position, the call whose reply stands there, however much it was edited.
    for index, call in enumerate(calls):
        if call.parent not in matches or (call.parent is None and call.tools != tuple(tools)):
            continue
        (start, total), added = matches[call.parent], (*call.messages, call.reply.message)
        found = list(map(likeness, messages[start : start + len(added)], added))
        if len(found) == len(added) and all(found[:-1]):
            answered[start + len(call.messages)] = index
            if found[-1]:
                matches[index] = start + len(added), total + sum(found)
    # Of equal matches the latest wins: that is the retry which the client went on with.
    parent, (covered, _) = max(reversed(matches.items()), key=lambda item: item[1])
    replies = (at for at in reversed(range(covered, len(messages))) if messages[at].role == "assistant")
    repeated = (index for at in replies for index in (find_reply(calls, messages[at]), answered.get(at)))
    follows = next((index for index in repeated if index is not None), parent)
    return Place(parent, follows, tuple(messages[covered:]), tuple(tools) if parent is None else ())


def refuse_prefill(calls: Sequence[Call], messages: Sequence[Message]) -> None:
    """Replies that lost their tool calls are finished turns. OpenClaw deletes unknown calls, and joins what is left."""
    if not messages or (last := messages[-1]).role != "assistant":
        return
    before_calls = tuple(call.reply.message.content.strip() for call in calls if call.reply.message.tool_calls)
    if last.tool_calls or not last.content.strip().endswith(tuple(filter(None, before_calls))):
        raise PrefillError(
            "This model does not support assistant message prefill. The conversation must end with a user message "
            "or a tool's result."
        )


def with_server_fields(calls: Sequence[Call], echo: Message) -> Message:
    """Agents drop what an endpoint added to its reply, so it is put back."""
    if (index := find_reply(calls, echo)) is None:
        return echo
    original = calls[index].reply.message
    fields = dict(original.server_fields or {})
    if "tool_calls" in fields and _ids(echo):  # Some of them may have been deleted.
        by_id = dict(zip((_bare(call.id) for call in original.tool_calls), fields["tool_calls"], strict=False))
        fields["tool_calls"] = [by_id.get(_bare(call.id), {}) for call in echo.tool_calls]
    return dataclasses.replace(echo, server_fields=fields)


def _ids(message: Message) -> set[str]:
    return {_bare(call.id) for call in message.tool_calls if call.id}


def _bare(given_id: str) -> str:
    return given_id if given_id.isalnum() else _PUNCTUATION.sub("", given_id)


def _requests(message: Message) -> list[tuple[str, object]]:
    return [(call.name, call.arguments) for call in message.tool_calls]
