"""The chat that keeps the token contract.

Sampled ids are the only record of a reply. When a request repeats a reply, in place or after compaction, its
stored ids are spliced into the prompt; only new messages are tokenised.
"""

import itertools
from collections.abc import Sequence

from hs_jax.acting.chat.budget import TokenBudget
from hs_jax.acting.chat.history import Place, call_id, find_reply, place, refuse_prefill
from hs_jax.acting.chat.template import ChatTemplate, Context
from hs_jax.core.errors import EngineError
from hs_jax.core.protocols import Engine, Sample, SampleRequest
from hs_jax.core.seeds import derive_seed
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall, ToolSpec
from hs_jax.core.trajectory.tree import Call, CallRole, Tokens, image_spans, token_ids, tokens_of


class RecordingChat:
    def __init__(self, engine: Engine, template: ChatTemplate, budget: TokenBudget, seed: int, group: str = "") -> None:
        self.calls: list[Call] = []
        self._engine = engine
        self._template = template
        self._budget = budget
        self._seed = seed
        self._group = group
        self._numbers = itertools.count()

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec] = (), role: CallRole = "main"
    ) -> Reply:
        refuse_prefill(self.calls, messages)
        where = place(self.calls, messages, tools)
        self._budget.admit(self._template.images_in(where.added))
        before, (context, images) = token_ids(self.calls, where.parent), self._context(where, tools)
        prompt = (*before, *context)
        number = next(self._numbers)
        request = SampleRequest(
            prompt=prompt,
            max_new_tokens=self._budget.room_for_reply(len(prompt)),
            stop_ids=self._template.stop_ids,
            temperature=self._budget.settings.temperature,
            seed=derive_seed(self._seed, "call", number),
            group=self._group,
            routes_from=max(len(before) - 1, 0),
            images=(*image_spans(self.calls, where.parent), *(span.moved(len(before)) for span in images)),
        )
        sample = await self._engine.generate(request)
        if not 0 < len(sample.ids) == len(sample.logprobs) <= request.max_new_tokens:
            raise EngineError(
                f"The engine returned {len(sample.ids)} ids with {len(sample.logprobs)} log-probabilities "
                f"for a request of up to {request.max_new_tokens} tokens."
            )
        reply = self._read(sample, number, prompt, tools)
        ids, logprobs = tuple(sample.ids), tuple(sample.logprobs)
        tokens = Tokens(tuple(context), ids, logprobs, sample.weight_version, sample.routes, tuple(images))
        self.calls.append(where.call(role, reply, tokens))
        return reply

    def count_tokens(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> int:
        where = place(self.calls, messages, tools)
        return len(token_ids(self.calls, where.parent)) + len(self._context(where, tools).ids)

    def fullness(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> float:
        return self._budget.fullness(self.count_tokens(messages, tools))

    def _context(self, where: Place, tools: Sequence[ToolSpec]) -> Context:
        """What a request adds to its parent's ids."""
        return self._template.context(self._sampled(where.parent), where.added, tools, self._stored_ids)

    def _stored_ids(self, message: Message) -> tuple[int, ...] | None:
        return self._sampled(find_reply(self.calls, message))

    def _sampled(self, index: int | None) -> tuple[int, ...] | None:
        return None if index is None else tokens_of(self.calls[index]).sampled

    def _read(self, sample: Sample, number: int, prompt: Sequence[int], tools: Sequence[ToolSpec]) -> Reply:
        parsed = self._template.parse(prompt, sample.ids, tools)
        calls = tuple(ToolCall(call_id(number, i), *call) for i, call in enumerate(parsed.calls))
        message = Message("assistant", parsed.content, parsed.reasoning, calls)
        truncated = sample.ids[-1] not in self._template.stop_ids
        return Reply(
            message, truncated, parsed.unparsed_calls, len(prompt), len(sample.ids), in_thought=parsed.in_thought
        )
