"""The model's own chat template, rendered in pieces that go between sampled replies.

A prompt is `opening(...)`, then for each earlier reply its stored ids and a `continuation(...)`. A reply is
never rendered again, so what a template does to old turns (dropping their reasoning, say) cannot reach it.
"""

import functools
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from hs_jax.acting.chat.dialect import ANY_TOOL, HELLO, Dialect, as_json
from hs_jax.acting.chat.mending import mend
from hs_jax.acting.chat.openai_format import Json, tool_to_wire
from hs_jax.acting.chat.parsing import ParsedReply, opens_a_thought, parse_reply
from hs_jax.acting.chat.tokenizer import ShieldingTokenizer
from hs_jax.core.errors import UserError
from hs_jax.core.files.models import declared_stop_ids, read_context_tokens
from hs_jax.core.trajectory.messages import Message, ToolSpec

STAND_IN = secrets.token_hex(12)
_PROMPT_END = 16  # Tokens, enough for `<think>` and the space after it.


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, context_tokens: int, stop_ids: Sequence[int], thinking: bool, own_syntax: bool = True
    ) -> None:
        self.dialect = Dialect(tokenizer, thinking, own_syntax)
        named = [tokenizer.bos_token or "", *map(tokenizer.backend_tokenizer.id_to_token, stop_ids)]
        self.text = ShieldingTokenizer(
            tokenizer.backend_tokenizer, self.dialect.markup() + "".join(filter(None, named))
        )
        self.context_tokens = context_tokens
        self.vocabulary_size: int = max(tokenizer.get_vocab().values()) + 1
        self.stop_ids = frozenset([*stop_ids, *self._end_of_turn(False), *self._end_of_turn(True)])

    def opening(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> list[int]:
        """The ids from the start of the conversation to the start of the next reply."""
        return self.text.encode(self.render(messages, [tool_to_wire(tool) for tool in tools]))

    def continuation(self, reply_ids: Sequence[int], messages: Sequence[Message], has_tools: bool) -> list[int]:
        """The ids between a sampled reply and the start of the next one."""
        ids = self.text.encode(self.after_reply(messages, has_tools))
        # The text after a reply opens with the end token, which a reply that was not cut off has itself.
        last = reply_ids[-1]
        ends = self.stop_ids if last == self.text.control_ids.get(self.dialect.syntax.end_of_call) else {last}
        found = (at for at, token in enumerate(ids[:2]) if last in self.stop_ids and token in ends)
        return ids[next(found, -1) + 1 :]

    def context(
        self,
        previous: Sequence[int] | None,
        messages: Sequence[Message],
        tools: Sequence[ToolSpec],
        ids_of_reply: Callable[[Message], Sequence[int] | None],
    ) -> list[int]:
        """What `messages` add after the reply `previous`, or from the start. Known replies are spliced in."""

        def encode(new: Sequence[Message]) -> list[int]:
            return self.opening(new, tools) if previous is None else self.continuation(previous, new, bool(tools))

        ids: list[int] = []
        pending: list[Message] = []
        for message in messages:
            if (previous or pending) and (reply_ids := ids_of_reply(message)):  # No template renders an empty chat.
                ids += [*encode(pending), *reply_ids]
                previous, pending = reply_ids, []
            else:
                pending.append(message)
        return ids + encode(pending)

    def parse(self, prompt: Sequence[int], reply_ids: Sequence[int], tools: Sequence[ToolSpec]) -> ParsedReply:
        body = reply_ids[:-1] if reply_ids[-1] in self.stop_ids else reply_ids
        in_thought = opens_a_thought(self.decode(prompt[-_PROMPT_END:]))
        return parse_reply(self.decode(body), in_thought, bool(tools), self.dialect.syntax, tools)

    def decode(self, ids: Sequence[int]) -> str:
        return self.text.decode(list(ids))

    def render(self, messages: Sequence[Message], tools: Sequence[Json], generation_prompt: bool = True) -> str:
        """Shielded text, for `text.encode`."""
        try:
            return self._render_as_given(messages, tools, generation_prompt)
        except jinja2.TemplateError:
            if (mended := mend(messages)) == list(messages):
                raise
            return self._render_as_given(mended, tools, generation_prompt)

    def needs_mending(self, messages: Sequence[Message], tools: Sequence[Json]) -> bool:
        try:
            if mend(messages) != list(messages):
                self._render_as_given(messages, tools, False)
        except jinja2.TemplateError:
            return True
        return False

    def after_reply(self, messages: Sequence[Message], has_tools: bool) -> str:
        """From the last word of a reply to the start of the next one."""
        text = self.render([HELLO, Message("assistant", STAND_IN), *messages], [ANY_TOOL] * has_tools)
        if STAND_IN not in text:
            raise jinja2.TemplateError("it leaves out the text of a reply")
        return text.partition(STAND_IN)[2]

    def _render_as_given(self, messages: Sequence[Message], tools: Sequence[Json], generation_prompt: bool) -> str:
        shielded = [self.text.shield(as_json(message), message.role == "assistant") for message in messages]
        return self.dialect.render(shielded, self.text.shield(tools), generation_prompt)

    def _end_of_turn(self, has_tools: bool) -> list[int]:
        if has_tools and "tool_use" not in self.dialect.own:
            return []
        ids = self.text.encode(self.after_reply([Message("user", "Go on")], has_tools))
        return [token for token in ids if token in self.text.control_ids.values()][:1]


@functools.cache
def load_template(folder: Path, thinking: bool = True, own_syntax: bool = True) -> ChatTemplate:
    from transformers import AutoTokenizer

    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise UserError(f"model.path: {folder} has no tokenizer.json.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"model.path: cannot read the tokenizer in {folder}: {error}") from error
    if not tokenizer.chat_template:
        raise UserError(f"model.path: {folder} has no chat template. Use an instruct model.")
    stop_ids = [token for token in (*declared_stop_ids(folder), tokenizer.eos_token_id) if token is not None]
    try:
        return ChatTemplate(tokenizer, read_context_tokens(folder), stop_ids, thinking, own_syntax)
    except jinja2.TemplateError as error:
        raise UserError(f"model.path: the chat template in {folder} fails: {error}") from error
