"""The chat over a model that takes and returns messages. It records the same tree, without token ids."""

import dataclasses
import itertools
from collections.abc import Sequence

import pydantic_core

from hs_jax.acting.chat.budget import TokenBudget
from hs_jax.acting.chat.history import call_id, place, refuse_prefill, with_server_fields
from hs_jax.core.errors import ContextOverflowError, PromptTooLongError, TooManyTokensError
from hs_jax.core.protocols import LimitReachedError, ReplyRequest, TextEngine
from hs_jax.core.seeds import derive_seed
from hs_jax.core.trajectory.episode import Status
from hs_jax.core.trajectory.messages import Message, Reply, ToolSpec
from hs_jax.core.trajectory.tree import Call, CallRole

_PIXELS_PER_CHARACTER = 256  # As in Qwen's models, at four characters a token.


class TextChat:
    """Lengths are estimates: characters, at the rate that the model's last usage figure showed."""

    def __init__(self, engine: TextEngine, budget: TokenBudget, seed: int) -> None:
        self.calls: list[Call] = []
        self._engine = engine
        self._budget = budget
        self._seed = seed
        self._numbers = itertools.count()
        self._tokens_per_character = 0.25

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec] = (), role: CallRole = "main"
    ) -> Reply:
        refuse_prefill(self.calls, messages)
        self._budget.admit(image for message in messages for image in message.images)
        number, characters = next(self._numbers), _length(messages, tools)
        estimate = self._tokens(characters)
        try:
            request = ReplyRequest(
                messages=tuple(with_server_fields(self.calls, message) for message in messages),
                tools=tuple(tools),
                max_new_tokens=self._budget.room_for_reply(estimate),
                temperature=self._budget.settings.temperature,
                seed=derive_seed(self._seed, "call", number),
            )
            reply = await self._engine.reply(request)
        except TooManyTokensError as error:  # Raised anew without its count, which is only an estimate.
            too_long = ContextOverflowError if self.calls else PromptTooLongError
            raise too_long(f"{error} Its length is an estimate." if error.tokens else str(error)) from error
        if reply.prompt_tokens:
            self._tokens_per_character = reply.prompt_tokens / characters
            if not self.calls:
                self._budget.first_prompt = reply.prompt_tokens

        reply = dataclasses.replace(
            reply,
            message=self._with_unique_ids(reply.message, number),
            prompt_tokens=reply.prompt_tokens or estimate,
            reply_tokens=reply.reply_tokens or self._tokens(count_characters([reply.message], ())),
        )
        self.calls.append(place(self.calls, messages, tools).call(role, reply))
        if reply.refused:
            raise LimitReachedError(Status.REFUSED)
        return reply

    def count_tokens(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> int:
        return self._tokens(_length(messages, tools))

    def fullness(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> float:
        return self._budget.fullness(self.count_tokens(messages, tools))

    def _tokens(self, characters: int) -> int:
        return round(characters * self._tokens_per_character)

    def _with_unique_ids(self, message: Message, number: int) -> Message:
        """Some servers check the form of their own ids, so those are kept. Others repeat them or give none."""
        taken = {"", *(call.id for earlier in self.calls for call in earlier.reply.message.tool_calls)}
        calls = []
        for index, call in enumerate(message.tool_calls):
            calls.append(dataclasses.replace(call, id=call_id(number, index)) if call.id in taken else call)
            taken.add(calls[-1].id)
        return dataclasses.replace(message, tool_calls=tuple(calls))


def _length(messages: Sequence[Message], tools: Sequence[ToolSpec]) -> int:
    pixels = sum(image.width * image.height for message in messages for image in message.images)
    return count_characters(messages, tools) + pixels // _PIXELS_PER_CHARACTER


def count_characters(messages: Sequence[Message], tools: Sequence[ToolSpec]) -> int:
    calls = [(call.name, call.arguments) for message in messages for call in message.tool_calls]
    structure = pydantic_core.to_json([calls, [vars(tool) for tool in tools]])
    return len(structure) + sum(len(message.content) for message in messages)
