"""An episode's model calls form a prefix tree, stored as deltas.

Invariant: joining `context + sampled` over the calls on a path gives exactly the ids that the engine saw
and sampled. A parent always stands before its children.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hs_jax.core.trajectory.images import ImageSpan
from hs_jax.core.trajectory.messages import Message, Reply, ToolSpec

CallRole = Literal["main", "summary", "subagent"]


@dataclass(frozen=True)
class Tokens:
    context: tuple[int, ...]  # What the prompt adds to the parent's path.
    sampled: tuple[int, ...]
    logprobs: tuple[float, ...]
    weight_version: int
    routes: str = ""  # As `Sample.routes`, from the parent's last token on. So those on a path join up.
    images: tuple[ImageSpan, ...] = ()  # Within `context`.


@dataclass(frozen=True)
class Call:
    parent: int | None
    role: CallRole
    messages: tuple[Message, ...]  # What the request adds after the parent's reply.
    reply: Reply
    tools: tuple[ToolSpec, ...] = ()  # Roots only: other tools start another tree.
    tokens: Tokens | None = None  # None where the model is behind a text API.
    follows: int | None = None  # The last reply that the request repeats: the parent, unless the history changed.
    dead: bool = False  # The agent did not go on with this reply.


def path_to(calls: Sequence[Call], index: int | None) -> list[int]:
    """The indices of the calls from a root down to `index`."""
    path = []
    while index is not None:
        path.append(index)
        index = calls[index].parent
    return path[::-1]


def token_ids(calls: Sequence[Call], index: int | None) -> list[int]:
    """The prompt of call `index`, followed by what it sampled."""
    ids: list[int] = []
    for step in path_to(calls, index):
        tokens = tokens_of(calls[step])
        ids += tokens.context
        ids += tokens.sampled
    return ids


def image_spans(calls: Sequence[Call], index: int | None) -> list[ImageSpan]:
    """Within `token_ids`."""
    spans, length = list[ImageSpan](), 0
    for tokens in (tokens_of(calls[step]) for step in path_to(calls, index)):
        spans += [span.moved(length) for span in tokens.images]
        length += len(tokens.context) + len(tokens.sampled)
    return spans


def conversation(calls: Sequence[Call], index: int | None) -> list[Message]:
    """The request of call `index`, followed by its reply."""
    path = (calls[step] for step in path_to(calls, index))
    return [message for call in path for message in (*call.messages, call.reply.message)]


def tools_of(calls: Sequence[Call], index: int) -> tuple[ToolSpec, ...]:
    return calls[path_to(calls, index)[0]].tools


def tokens_of(call: Call) -> Tokens:
    if call.tokens is None:
        raise ValueError("This episode was recorded without token ids, so it cannot be used for RL.")
    return call.tokens
