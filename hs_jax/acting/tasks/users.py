"""A user who answers the agent: a function, or the judge's model in a role, as in tau-bench."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hs_jax.acting.plain.calling import MISREADINGS, Function, call, name_of
from hs_jax.acting.plain.rewards import arguments_in_episode
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.judge import Question, object_of
from hs_jax.core.errors import ToolError, UserError
from hs_jax.core.plugins import describe_failure, load_plugin
from hs_jax.core.protocols import Task
from hs_jax.core.trajectory.messages import Message

PLAYED_BY_THE_JUDGE = "judge"
_ROLE = """Play a user who is talking to an agent, and write the user's next message. This is your situation:

{}

Write one short message in your own words. Tell the agent only what it asks for or needs now, and make up nothing that \
your situation does not give you. Set "done" once you have what you came for, or can see that you will not get it."""
_GREETING = "Hello. How can I help you?"
_ANSWER = object_of(message={"type": "string"}, done={"type": "boolean"})


@dataclass(frozen=True)
class User:
    """One rollout's. It is not shown the harness's own messages, which would make its answers depend on the harness."""

    function: Function
    task: Task
    state: Any
    seed: int
    seconds: float | None
    heard: list[Message] = field(default_factory=list)
    exceptions: list[str] = field(default_factory=list)

    async def __call__(self, reply: Message) -> str:
        """Empty if the conversation is over."""
        self.heard.append(Message("assistant", reply.content))
        try:
            async with asyncio.timeout(self.seconds) as timeout:
                answer = await call(self.function, self.arguments())
        except (*MISREADINGS, ToolError, TimeoutError) as error:  # The agent's reply may be the cause.
            cause = "passed tasks.grader_seconds" if timeout.expired() else f"raised {describe_failure(error)}"
            self.exceptions.append(f"A conversation ended as the user {name_of(self.function)} {cause}")
            return ""
        if not isinstance(answer, str | None):
            raise UserError(f"The user {name_of(self.function)} must return text or None, not {answer!r:.100}.")
        self.heard.append(Message("user", answer or ""))
        return answer or ""

    async def opening(self) -> str:
        """For a task without a prompt."""
        if not (words := await self(Message("assistant", _GREETING))):
            raise UserError(" ".join(["The task has no prompt, and its user gave none.", *self.exceptions]))
        return words

    def arguments(self) -> dict[str, Any]:
        earlier = [message for message in self.task.history if message.role in ("user", "assistant")]
        conversation = [*earlier, *[Message("user", self.task.prompt)] * bool(self.task.prompt), *self.heard]
        return arguments_in_episode(self.function, self.task, conversation, self.state, seed=self.seed)


def user_named(name: str, backstage: Backstage) -> Function:
    async def judge(instruction: str, transcript: Sequence[Message]) -> str | None:
        said = tuple(("You said" if m.role == "user" else "The agent said", m.content) for m in transcript)
        [answer] = await backstage.ask(Question(_ROLE.format(instruction), said, _ANSWER))
        return None if answer["done"] else answer["message"]

    if name != PLAYED_BY_THE_JUDGE and ":" not in name:
        raise UserError(f"tasks.user: {name} is unknown. Write {PLAYED_BY_THE_JUDGE} or FILE.py:NAME.")
    return judge if name == PLAYED_BY_THE_JUDGE else load_plugin(name)
