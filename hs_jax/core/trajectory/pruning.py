"""Tells apart the calls of an agent that says nothing about them: sub-agents' calls, and dead ones.

This follows ClawGym II (arXiv 2608.16798), but along `Call.follows` and not the prefix tree: a reply that the agent
went on with stays alive even if the history before it was then rewritten.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hs_jax.core.trajectory.messages import Message
from hs_jax.core.trajectory.tree import Call, CallRole, conversation, tools_of

_SHORTEST_BRIEF = 8  # Characters. A shorter argument could end a message by chance.


def prune(calls: Sequence[Call]) -> tuple[Call, ...]:
    """The same calls, with `role` and `dead` filled in."""
    roles = _roles(calls)
    calls = [dataclasses.replace(call, role=role) for call, role in zip(calls, roles, strict=True)]
    alive = {index for segment in _segments(calls) for index in _longest_chain(calls, segment)}
    return tuple(dataclasses.replace(call, dead=index not in alive) for index, call in enumerate(calls))


def count_leaves(calls: Sequence[Call]) -> int:
    """Of the prefix tree."""
    return len(calls) - len({call.parent for call in calls} - {None})


def count_dead_leaves(calls: Sequence[Call]) -> int:
    followed = {call.follows for call in calls if call.dead}
    return sum(call.dead and index not in followed for index, call in enumerate(calls))


def count_prefix_breaks(calls: Sequence[Call]) -> int:
    """Calls that go on from a reply under a rewritten history, other than those of a compaction."""
    return sum(
        call.follows != call.parent and "summary" not in (call.role, calls[index - 1].role)
        for index, call in enumerate(calls)
    )


def main_transcript(calls: Sequence[Call]) -> list[Message]:
    """What the main agent was told and said, each message once."""
    transcript: list[Message] = []
    for call in calls:
        if call.role == "main" and not call.dead:
            news = _since_last_reply(call.messages) if call.follows != call.parent else call.messages
            transcript += [message for message in news if not (transcript and message.role == "system")]
            transcript.append(call.reply.message)
    return transcript


def _roles(calls: Sequence[Call]) -> list[CallRole]:
    roles: list[CallRole] = []
    latest_main = None
    for index, call in enumerate(calls):
        if call.role != "main" or latest_main is None:
            role = call.role
        elif call.follows is not None and roles[call.follows] != "summary":
            role = roles[call.follows]
        else:  # A new conversation.
            role = "subagent" if _is_briefed(calls, index) or _interrupts(calls, index, latest_main) else "main"
        roles.append(role)
        latest_main = index if role == "main" else latest_main
    return roles


def _is_briefed(calls: Sequence[Call], index: int) -> bool:
    """Whether it is asked to do what the policy wrote into an argument, which a summary may only happen to quote."""
    replies = [(call.role, call.reply.message) for call in calls[:index]]
    briefs = set(_strings([call.arguments for _, reply in replies for call in reply.tool_calls]))
    summaries = tuple(reply.content.strip() for role, reply in replies if role == "summary" and reply.content.strip())
    asked = [m.content.strip() for m in calls[index].messages if m.role == "user" and m not in calls[0].messages]
    return any(f"\n{text}".endswith(f"\n{brief}") for text in asked if not text.endswith(summaries) for brief in briefs)


def _interrupts(calls: Sequence[Call], index: int, main: int) -> bool:
    """Whether it comes during a tool call of `main`, and is neither a retry nor the start of the next segment."""
    if not calls[main].reply.message.tool_calls or calls[index].messages == calls[main].messages:
        return False
    if tools_of(calls, index) != tools_of(calls, main):
        return True
    if calls[index - 1].role == "summary":  # A compaction may bring the system prompt up to date.
        return False
    first, second = ([m for m in conversation(calls, i)[:1] if m.role == "system"] for i in (index, main))
    return first != second or any(later.follows == main for later in calls[index:])


def _segments(calls: Sequence[Call]) -> Iterable[list[int]]:
    """The calls of each conversation between two compactions.

    Equal requests are tries of one start, unless a call in another role lies between them.
    """
    segments: dict[object, list[int]] = {}
    keys: list[object] = []
    stretch = 0  # Counts the changes of role.
    for index, call in enumerate(calls):
        role_before = calls[max(index - 1, 0)].role
        stretch += call.role != role_before
        compacted = role_before == "summary" and call.follows != call.parent
        if call.follows is not None and calls[call.follows].role == call.role and not compacted:
            keys.append(keys[call.follows])
        else:
            keys.append((stretch, call.parent, repr((call.messages, [m.images for m in call.messages], call.tools))))
        segments.setdefault(keys[-1], []).append(index)
    return segments.values()


def _longest_chain(calls: Sequence[Call], segment: Sequence[int]) -> list[int]:
    """Of equally long ones the latest, which is the try that the agent accepted."""
    chains: dict[int | None, list[int]] = {}
    for index in segment:
        chains[index] = [*chains.get(calls[index].follows, []), index]
    return max(reversed(chains.values()), key=len)


def _since_last_reply(messages: Sequence[Message]) -> Sequence[Message]:
    replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
    return messages[max(replies, default=-1) + 1 :]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str) and len(value.strip()) >= _SHORTEST_BRIEF:
        yield value.strip()
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
