"""Gives recorded calls the token ids that a model would have seen and sampled, for supervised training."""

import dataclasses
from collections.abc import Sequence

from hs_jax.acting.chat.template import ChatTemplate
from hs_jax.core.trajectory.messages import Message
from hs_jax.core.trajectory.tree import Call, Tokens, tokens_of


def tokenise_calls(calls: Sequence[Call], template: ChatTemplate) -> tuple[Call, ...]:
    """Always from the messages, since ids that a call already has may be another tokenizer's."""

    def reply_ids(message: Message) -> list[int] | None:
        return template.reply(message) if message.role == "assistant" else None

    done: list[Call] = []
    for call in calls:
        previous = None if call.parent is None else tokens_of(done[call.parent]).sampled
        context = template.context(previous, call.messages, call.tools, reply_ids)
        sampled = template.reply(call.reply.message)
        if call.reply.truncated and len(sampled) > 1:  # It did not end there, so the end token is not taught.
            sampled = sampled[:-1]
        tokens = Tokens(tuple(context), tuple(sampled), (0.0,) * len(sampled), weight_version=0)
        message = call.reply.message  # Cut off while thinking, it would be taught with an end to the thought.
        unfinished_thought = call.reply.truncated and not (message.content or message.tool_calls)
        done.append(dataclasses.replace(call, tokens=tokens, dead=call.dead or unfinished_thought))
    return tuple(done)
