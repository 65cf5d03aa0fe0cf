"""What the model sees of an episode, and compaction, which replaces old turns by the policy's own summary."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from hs_jax.acting.harness.wording import Wording
from hs_jax.acting.sandbox.files import write_file
from hs_jax.core.errors import ToolError
from hs_jax.core.protocols import Compaction, Session
from hs_jax.core.trajectory.messages import Message, ToolSpec

Turn = tuple[Message, ...]  # A reply and all that answered it.


@dataclass(frozen=True)
class Context:
    opening: tuple[Message, ...]  # The system prompt and the task.
    tools: tuple[ToolSpec, ...]
    turns: tuple[Turn, ...] = ()
    note: tuple[Message, ...] = ()  # Stands for the turns that were compacted away.
    summaries: tuple[str, ...] = ()

    @property
    def messages(self) -> list[Message]:
        return [*self.opening, *self.note, *(message for turn in self.turns for message in turn)]

    def with_turns(self, turns: Sequence[Turn]) -> "Context":
        return dataclasses.replace(self, turns=tuple(turns))


async def compact_if_due(context: Context, policy: Compaction, session: Session, wording: Wording) -> Context:
    """A compacted context no longer extends the old one, so the next call starts a new segment."""
    cut = _turns_to_replace(context, policy, session)
    if cut == 0:
        return context
    request = Message("user", wording.say("summary_request"))
    # The same tools as a normal turn, so that the request shares its prefix with the episode.
    replaced = context.with_turns(context.turns[:cut])
    reply = await session.chat.complete([*replaced.messages, request], context.tools, role="summary")
    # A reply with only a call or only reasoning must not wipe out the summary before it.
    summaries = (*context.summaries, reply.message.content) if reply.message.content else context.summaries
    if policy.summary_file:
        # All of them, as the policy may have written this one without reading the last. An agent that has
        # made the path unwritable goes without.
        with contextlib.suppress(ToolError):
            await write_file(session.sandbox, policy.summary_file, ("\n\n".join(summaries) + "\n").encode())
    note = Message("user", wording.say("summary_note", summary="".join(summaries[-1:]), file=policy.summary_file))
    session.transcript.append(note)
    return Context(context.opening, context.tools, context.turns[cut:], (note,), summaries)


def _turns_to_replace(context: Context, policy: Compaction, session: Session) -> int:
    def fullness_from(cut: int) -> float:
        return session.chat.fullness(context.with_turns(context.turns[cut:]).messages, context.tools)

    count = len(context.turns)
    cut = max(count - policy.keep_turns, 0)
    if count < 2 or fullness_from(0) < policy.at_fullness:
        return cut if cut >= policy.after_turns else 0
    # Short of room, keep fewer turns rather than compact again at once. The newest is always kept: the
    # model has not seen its results yet.
    roomy = (fullness_from(count) + policy.at_fullness) / 2
    return next((more for more in range(max(cut, 1), count) if fullness_from(more) <= roomy), count - 1)
