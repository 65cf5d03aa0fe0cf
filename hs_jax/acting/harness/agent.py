"""The agent loop that all white-box harnesses share."""

import dataclasses
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass
from random import Random

from hs_jax.acting.harness.context import Context, compact_if_due
from hs_jax.acting.harness.dispatch import run_call, with_canonical_form
from hs_jax.acting.harness.wording import Wording
from hs_jax.core.protocols import Blueprint, Session
from hs_jax.core.seeds import derive_seed
from hs_jax.core.trajectory.episode import Status
from hs_jax.core.trajectory.messages import Message, Reply, message_of

Respondent = Callable[[Message], Awaitable[str]]  # The user's answer to a reply. An empty one ends the conversation.


@dataclass(frozen=True)
class WhiteBoxHarness:
    blueprint: Blueprint
    wording: Wording
    max_output_chars: int
    _: KW_ONLY
    history: tuple[Message, ...] = ()  # The task's, before its prompt.
    user: Respondent | None = None

    def opening(self, prompt: str) -> Context:
        system = [*self.blueprint.system, *(message.content for message in self.history if message.role == "system")]
        turns = (message for message in self.history if message.role != "system")
        messages = Message("system", "\n\n".join(system)), *turns, Message("user", prompt)
        return Context(messages, tuple(tool.spec for tool in self.blueprint.tools))

    async def run(self, session: Session) -> Status:
        blueprint, transcript = self.blueprint, session.transcript
        context = self.opening(session.prompt)
        transcript += context.messages
        for turn in range(1, session.max_turns + 1):
            if blueprint.compaction:
                context = await compact_if_due(context, blueprint.compaction, session, self.wording)
            reply = await session.chat.complete(context.messages, context.tools)

            turn_start = len(transcript)
            calls = tuple(with_canonical_form(call, blueprint.tools) for call in reply.message.tool_calls)
            transcript.append(dataclasses.replace(reply.message, tool_calls=calls))
            for call in calls:
                result = await run_call(call, blueprint.tools, session.sandbox, self.max_output_chars)
                text = blueprint.observe(call.name, result, Random(derive_seed(session.seed, call.id)))
                transcript.append(message_of("tool", [text, *result.images], tool_call_id=call.id))

            notices = self._notices(reply, turn)
            if not calls and not notices:
                if not (self.user and (answer := await self.user(reply.message))):
                    return Status.COMPLETED
                notices = [answer]
            if notices:
                transcript.append(Message("user", "\n\n".join(notices)))
            context = context.with_turns([*context.turns, tuple(transcript[turn_start:])])
        return Status.TURN_LIMIT

    def _notices(self, reply: Reply, turn: int) -> list[str]:
        """What the harness itself says after a turn. A final answer gets nothing."""
        notices = []
        if reply.truncated:
            notices.append("cut_off")
        elif reply.unparsed_calls:
            notices.append("unparsed_call")
        elif self.blueprint.plans_first and turn == 1 and not (reply.message.tool_calls or self.user):
            notices.append("carry_out_plan")  # A plan alone must not pass for the final answer.
        goes_on = notices or reply.message.tool_calls
        if goes_on and self.blueprint.check_every and turn % self.blueprint.check_every == 0:
            notices.append("progress_check")
        return [self.wording.say(name, turn=turn) for name in notices]
