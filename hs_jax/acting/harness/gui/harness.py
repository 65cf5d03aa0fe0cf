"""A browser harness's loop: look, reply, act. It ends with the page's task, or at a reply without an action."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from hs_jax.acting.browser.naming import NAMINGS
from hs_jax.acting.browser.tools import ENDED, actions
from hs_jax.acting.browser.visit import Visit
from hs_jax.acting.harness.dispatch import run_call, shorten, with_canonical_form, without_aliases
from hs_jax.acting.harness.gui.styles import STYLES
from hs_jax.core.design.space import Levels
from hs_jax.core.errors import ToolError
from hs_jax.core.protocols import Session
from hs_jax.core.trajectory.episode import Status
from hs_jax.core.trajectory.images import Image
from hs_jax.core.trajectory.messages import Message, join_parts

_VIEWS = ("a screenshot", "the accessibility tree", "the accessibility tree and a screenshot")
_PAST_VIEWS = (None, 2, 0)  # None keeps all.
_LEFT_OUT = "(The window as it was then is left out.)"
_UNREAD = "Your reply was cut off, or its action could not be read. Try again."


class _Said(NamedTuple):
    message: Message
    view: Sequence[str | Image] = ()  # Of the window. It follows the message's text.

    def shown(self, with_view: bool = True) -> Message:
        if not self.view:
            return self.message
        content, images = join_parts(filter(None, [self.message.content, *(self.view if with_view else [_LEFT_OUT])]))
        return dataclasses.replace(self.message, content=content, images=images)


class BrowserHarness:
    """For one episode."""

    def __init__(self, levels: Levels, visit: Visit, max_output_chars: int) -> None:
        self._levels, self._visit, self._max_chars = levels, visit, max_output_chars
        self._naming = NAMINGS[levels["n"]](visit)
        self._actions = without_aliases(actions(self._naming))
        self.style = STYLES[levels["a"]]([action.spec for action in self._actions])

    def system_prompt(self) -> str:
        task = f"You use a web browser, and see its window as {_VIEWS[self._levels['v']]}."
        return f"{task} {self._naming.explanation()}\n{self.style.explanation()}"

    async def run(self, session: Session) -> Status:
        task = _Said(Message("user", self._visit.instruction), await self._view())
        history = [_Said(Message("system", self.system_prompt())), task]
        session.transcript.extend(said.shown() for said in history)
        for _ in range(session.max_turns):
            reply = await session.chat.complete(self._context(history), self.style.tools())
            history.append(_Said(reply.message))
            session.transcript.append(reply.message)
            answers = await self._act(reply.message, session)
            if not answers and not (reply.truncated or reply.unparsed_calls):
                return Status.COMPLETED
            *earlier, last = answers or [Message("user", _UNREAD)]
            if self._visit.has_ended:
                session.transcript.extend([*earlier, last])
                return Status.COMPLETED
            history += (new := [*map(_Said, earlier), _Said(last, await self._view())])
            session.transcript.extend(said.shown() for said in new)
        return Status.TURN_LIMIT

    async def _act(self, reply: Message, session: Session) -> list[Message]:
        """The answer to each call. The reply in the transcript learns what its calls meant."""
        answers, meant = [], []
        for call in self.style.calls(reply):
            try:
                plain = with_canonical_form(self.style.resolve(call), self._actions)
                text = (await run_call(plain, self._actions, session.sandbox, self._max_chars)).text
            except ToolError as error:
                plain, text = call, f"Error: {error}"
            meant.append(dataclasses.replace(plain, name=call.name, arguments=call.arguments))
            text = (text or (ENDED if self._visit.has_ended else "Done.")) + self.style.remark(reply)
            answers.append(Message("tool", text, tool_call_id=call.id) if call.id else Message("user", text))
        if self.style.tools():
            session.transcript[-1] = dataclasses.replace(session.transcript[-1], tool_calls=tuple(meant))
        return answers

    async def _view(self) -> list[str | Image]:
        level = self._levels["v"]
        try:
            tree = [shorten(await self._naming.tree(), self._max_chars)] if level else []
            return [*tree, *([await self._naming.screenshot()] if level != 1 else [])]
        except ToolError as error:  # An action may have led to it, so the episode must still be scored.
            return [f"Error: {error}"]

    def _context(self, history: Sequence[_Said]) -> list[Message]:
        past, with_views = _PAST_VIEWS[self._levels["k"]], [at for at, said in enumerate(history) if said.view]
        kept = with_views if past is None else with_views[-1 - past :]
        return [said.shown(at in kept) for at, said in enumerate(history)]
