"""The model's own chat template, rendered in pieces that go between sampled replies.

A prompt is `opening(...)`, then for each earlier reply its stored ids and a `continuation(...)`. A reply is
never rendered again, so what a template does to old turns (dropping their reasoning, say) cannot reach it.
"""

import dataclasses
import functools
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from hs_jax.acting.chat.fallback import as_plain_messages
from hs_jax.acting.chat.openai_format import tool_to_wire
from hs_jax.acting.chat.parsing import ParsedReply, parse_reply
from hs_jax.acting.chat.tokenizer import ShieldingTokenizer
from hs_jax.core.errors import UserError
from hs_jax.core.files.models import read_context_tokens
from hs_jax.core.files.text import read_json
from hs_jax.core.trajectory.messages import Message, ToolCall, ToolSpec

_STAND_IN = secrets.token_hex(12)
_FIRST_TURN = (Message("user", "Hello"), Message("assistant", _STAND_IN))


class ChatTemplate:
    def __init__(self, tokenizer: Any, context_tokens: int, stop_ids: Sequence[int], thinking: bool) -> None:
        self._tokenizer = tokenizer
        self._text = ShieldingTokenizer(tokenizer.backend_tokenizer)
        self._thinking = thinking
        self.context_tokens = context_tokens
        self.vocabulary_size: int = max(tokenizer.get_vocab().values()) + 1
        self.has_native_tools = self._writes_tool_calls_we_can_read()
        after_reply = self._text.encode(self._after_reply([Message("user", "Go on")]))
        end_of_turn = [token for token in after_reply if token in self._text.control_ids.values()][:1]
        self.stop_ids = frozenset([*stop_ids, *end_of_turn])
        self._first_prompt = self._render(_FIRST_TURN[:1], ())
        self._starts_in_thought = self._first_prompt.rstrip().endswith("<think>")

    def opening(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> list[int]:
        """The ids from the start of the conversation to the start of the next reply."""
        return self._text.encode(self._render(messages, tools))

    def continuation(self, reply_ids: Sequence[int], messages: Sequence[Message]) -> list[int]:
        """The ids between a sampled reply and the start of the next one."""
        ids = self._text.encode(self._after_reply(messages))
        # The text after a reply opens with the end token, which a reply that was not cut off has itself.
        ended = reply_ids[-1] in self.stop_ids and reply_ids[-1] in ids[:2]
        return ids[ids.index(reply_ids[-1]) + 1 :] if ended else ids

    def context(
        self,
        previous: Sequence[int] | None,
        messages: Sequence[Message],
        tools: Sequence[ToolSpec],
        ids_of_reply: Callable[[Message], Sequence[int] | None],
    ) -> list[int]:
        """What `messages` add after the reply `previous`, or from the start. Known replies are spliced in."""

        def encode(new: Sequence[Message]) -> list[int]:
            return self.opening(new, tools) if previous is None else self.continuation(previous, new)

        ids: list[int] = []
        pending: list[Message] = []
        for message in messages:
            if (previous or pending) and (reply_ids := ids_of_reply(message)):  # No template renders an empty chat.
                ids += [*encode(pending), *reply_ids]
                previous, pending = reply_ids, []
            else:
                pending.append(message)
        return ids + encode(pending)

    def reply(self, message: Message) -> list[int]:
        """The ids that a model would sample to give this reply, up to its end token."""
        if not self._thinking:
            message = dataclasses.replace(message, reasoning="")
        whole = self._render([_FIRST_TURN[0], message], (), generation_prompt=False)
        ids = self._text.encode(whole.removeprefix(self._first_prompt))
        ends = [index for index, token in enumerate(ids) if token in self.stop_ids]
        if not (whole.startswith(self._first_prompt) and ends):
            raise UserError("model.path: the chat template writes a reply in another way than it asks for one.")
        return ids[: ends[0] + 1]

    def parse(self, reply_ids: Sequence[int], has_tools: bool) -> ParsedReply:
        body = reply_ids[:-1] if reply_ids[-1] in self.stop_ids else reply_ids
        return parse_reply(self.decode(body), self._starts_in_thought, has_tools)

    def decode(self, ids: Sequence[int]) -> str:
        return self._text.decode(list(ids))

    def _after_reply(self, messages: Sequence[Message]) -> str:
        return self._render([*_FIRST_TURN, *messages], ()).partition(_STAND_IN)[2]

    def _render(self, messages: Sequence[Message], tools: Sequence[ToolSpec], generation_prompt: bool = True) -> str:
        if self.has_native_tools:
            return self._apply(messages, tools, generation_prompt)
        return self._apply(as_plain_messages(messages, tools), (), generation_prompt)

    def _apply(self, messages: Sequence[Message], tools: Sequence[ToolSpec], generation_prompt: bool = True) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                self._text.shield([_as_dict(message) for message in messages]),
                tools=self._text.shield([tool_to_wire(tool) for tool in tools]) or None,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                enable_thinking=self._thinking,
                date_string="26 Jul 2024",  # Llama 3.2 would print today's, so prompts would vary by day.
            )
        except (TypeError, AttributeError) as error:  # It met a schema or arguments of a shape that it does not expect.
            raise jinja2.TemplateError(str(error)) from error
        return str(text)

    def _writes_tool_calls_we_can_read(self) -> bool:
        call = ToolCall("call0", "probe", {"key": "value"})
        tool = ToolSpec(call.name, "first-probe", {"type": "object", "properties": {}})
        reply = Message("assistant", "", tool_calls=(call,))
        try:
            text = self._apply([_FIRST_TURN[0], reply, Message("tool", "second-probe")], [tool])
        except jinja2.TemplateError:
            return False
        shown = "first-probe" in text and "second-probe" in text
        return shown and (call.name, call.arguments) in parse_reply(text).calls


@functools.cache
def load_template(folder: Path, thinking: bool = True) -> ChatTemplate:
    from transformers import AutoTokenizer

    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise UserError(f"model.path: {folder} has no tokenizer.json.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"model.path: cannot read the tokenizer in {folder}: {error}") from error
    if not tokenizer.chat_template:
        raise UserError(f"model.path: {folder} has no chat template. Use an instruct model.")

    generation_file = folder / "generation_config.json"
    declared = read_json(generation_file if generation_file.is_file() else folder / "config.json").get("eos_token_id")
    stop_ids = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    try:
        return ChatTemplate(tokenizer, read_context_tokens(folder), [i for i in stop_ids if i is not None], thinking)
    except jinja2.TemplateError as error:
        raise UserError(f"model.path: the chat template in {folder} fails: {error}") from error


def _as_dict(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return fields
