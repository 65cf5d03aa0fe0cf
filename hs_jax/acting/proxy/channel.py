"""One episode as the proxy sees it: its chat, its limits and its tools."""

import asyncio
import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from hs_jax.acting.chat.history import refuse_prefill
from hs_jax.acting.chat.text import count_characters
from hs_jax.acting.proxy.mcp import Toolbox
from hs_jax.acting.proxy.responses import Stored
from hs_jax.acting.proxy.wire import OverflowRefusalError
from hs_jax.core.errors import ContextOverflowError, PromptTooLongError
from hs_jax.core.protocols import Chat, LimitReachedError
from hs_jax.core.trajectory.episode import Status
from hs_jax.core.trajectory.messages import Message, Reply, ToolSpec
from hs_jax.core.trajectory.tree import CallRole

SETTLE_SECONDS = 10.0
_CHARACTERS_PER_TOKEN = 32  # More than any text has on average.
_ALWAYS_COUNTED = 1 << 16  # A count is given as if the context had at least this many tokens.


class Channel:
    def __init__(
        self,
        chat: Chat,
        context_tokens: int,
        max_turns: int | None = None,
        role_patterns: Mapping[CallRole, re.Pattern[str]] | None = None,
        toolbox: Toolbox | None = None,
    ) -> None:
        self.chat, self.toolbox = chat, toolbox
        self.stored = Stored()
        self.overflowed = False  # Whether the last request did.
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._context_tokens, self._max_turns, self._patterns = context_tokens, max_turns, role_patterns or {}
        self._pending: set[asyncio.Task[Reply]] = set()
        self._turns: Counter[bool] = Counter()  # Summaries are counted apart.

    def start(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], role: CallRole | None
    ) -> asyncio.Task[Reply]:
        task = asyncio.create_task(self._complete(messages, tools, role or self._role_of(messages)))
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)
        return task

    def count_tokens(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> int:
        if tokens := self._far_too_many(messages, tools, max(self._context_tokens, _ALWAYS_COUNTED)):
            raise OverflowRefusalError(tokens, self._context_tokens, "at least")
        return self.chat.count_tokens(messages, tools)

    def fail(self, error: Exception) -> None:
        """The first failure is what ends the episode."""
        if not self.failure.done():
            self.failure.set_result(error)

    async def settle(self, seconds: float = SETTLE_SECONDS) -> None:
        """Waits for calls in flight and then gives them up, so that the record stands still."""
        try:
            if self._pending:
                await asyncio.wait(self._pending, timeout=seconds)
        finally:
            for task in self._pending:
                task.cancel()

    async def _complete(self, messages: Sequence[Message], tools: Sequence[ToolSpec], role: CallRole) -> Reply:
        if self._turns[role == "summary"] == self._max_turns:
            raise LimitReachedError(Status.TURN_LIMIT)
        self._turns[role == "summary"] += 1
        try:
            return await self._sample(messages, tools, role)
        except BaseException:  # A request without a reply costs no turn.
            self._turns[role == "summary"] -= 1
            raise

    async def _sample(self, messages: Sequence[Message], tools: Sequence[ToolSpec], role: CallRole) -> Reply:
        self.overflowed = False
        at_least = self._far_too_many(messages, tools, self._context_tokens)
        try:
            if at_least:
                too_long = ContextOverflowError if self.chat.calls else PromptTooLongError
                raise too_long(f"A prompt has at least {at_least} tokens; the context holds {self._context_tokens}.")
            refuse_prefill(self.chat.calls, messages)
            return await self.chat.complete(messages, tools, role)
        except (ContextOverflowError, PromptTooLongError) as error:
            self.overflowed = True
            if isinstance(error, PromptTooLongError):
                self.fail(error)
            tokens = at_least or error.tokens or self.chat.count_tokens(messages, tools)
            hedge = "at least" if at_least else "" if error.tokens else "about"
            raise OverflowRefusalError(tokens, self._context_tokens, hedge) from error

    def _far_too_many(self, messages: Sequence[Message], tools: Sequence[ToolSpec], limit: int) -> int:
        """A lower bound, where it alone is past `limit`. Tokenising so much would stall every episode."""
        at_least = max(count_characters(messages, tools) // _CHARACTERS_PER_TOKEN, len(messages))
        thoughts = [len(message.reasoning) for message in messages]
        if at_least <= limit < sum(thoughts) // _CHARACTERS_PER_TOKEN:
            # Only the chat knows which reasoning reaches the model, so it counts ever longer beginnings of it.
            kept = _CHARACTERS_PER_TOKEN * limit // len(messages)
            while at_least <= limit and kept < max(thoughts):
                shortened = [dataclasses.replace(message, reasoning=message.reasoning[:kept]) for message in messages]
                at_least, kept = self.chat.count_tokens(shortened, tools), 4 * kept
        return at_least if at_least > limit else 0

    def _role_of(self, messages: Sequence[Message]) -> CallRole:
        """By the agent's own words. Replies and tool results could quote them, so those are never searched."""
        texts = [message.content for message in messages if message.role in ("system", "user") and self.chat.calls]
        return next((role for role, pattern in self._patterns.items() if any(map(pattern.search, texts))), "main")
