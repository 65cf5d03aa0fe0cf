"""The model's own chat template, rendered in pieces that go between sampled replies.

A prompt is `opening(...)`, then for each earlier reply its stored ids and a `continuation(...)`. A reply is
never rendered again, so what a template does to old turns (dropping their reasoning, say) cannot reach it.
"""

import functools
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from hs_jax.acting.chat.dialect import ANY_TOOL, HELLO, Dialect, as_json
from hs_jax.acting.chat.mending import mend
from hs_jax.acting.chat.openai_format import Json, tool_to_wire
from hs_jax.acting.chat.parsing import ParsedReply, opens_a_thought, parse_reply
from hs_jax.acting.chat.tokenizer import ShieldingTokenizer
from hs_jax.core.errors import UserError
from hs_jax.core.files.models import declared_stop_ids, read_context_tokens
from hs_jax.core.image_processor import ImageProcessor, load_processor
from hs_jax.core.protocols import ImageLimitError
from hs_jax.core.trajectory.images import Image, ImageSpan
from hs_jax.core.trajectory.messages import Message, ToolSpec, as_seen

STAND_IN = secrets.token_hex(12)
_PROMPT_END = 16  # Tokens, enough for `<think>` and the space after it.


class Context(NamedTuple):
    ids: list[int]
    images: list[ImageSpan]


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        context_tokens: int,
        stop_ids: Sequence[int],
        thinking: bool,
        own_syntax: bool = True,
        processor: ImageProcessor | None = None,
    ) -> None:
        self.dialect = Dialect(tokenizer, thinking, own_syntax)
        self.processor = processor if processor and processor.placeholder in tokenizer.get_added_vocab() else None
        named = [tokenizer.bos_token or "", *map(tokenizer.backend_tokenizer.id_to_token, stop_ids)]
        named += [self.processor.placeholder] if self.processor else []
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
    ) -> Context:
        """What `messages` add after the reply `previous`, or from the start. Known replies are spliced in."""
        context = Context([], [])

        def add(new: Sequence[Message]) -> None:
            ids = self.opening(new, tools) if previous is None else self.continuation(previous, new, bool(tools))
            context.images.extend(span.moved(len(context.ids)) for span in self.find_images(ids, new))
            context.ids.extend(ids)

        pending: list[Message] = []
        for message in messages:
            if (previous or pending) and (reply_ids := ids_of_reply(message)):  # No template renders an empty chat.
                add(pending)
                context.ids.extend(reply_ids)
                previous, pending = reply_ids, []
            else:
                pending.append(message)
        add(pending)
        return context

    def images_in(self, messages: Sequence[Message]) -> list[Image]:
        """Those that the model is shown."""
        return [image for message in messages for image in as_seen(message, bool(self.processor)).images]

    def find_images(self, ids: Sequence[int], messages: Sequence[Message]) -> list[ImageSpan]:
        """`ids` are rendered from `messages`, so none of them was sampled."""
        if not (self.processor and (images := self.images_in(messages))):
            return []
        if not (spans := self.processor.spans(ids, self.text.control_ids[self.processor.placeholder], images)):
            raise jinja2.TemplateError("it does not write each image once, in its place")
        return spans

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
        seen = [as_seen(message, bool(self.processor)) for message in messages]
        shielded = [self.text.shield(as_json(message), message.role == "assistant") for message in seen]
        text = self.dialect.render(shielded, self.text.shield(tools), generation_prompt)
        if not (self.processor and (images := self.images_in(seen))):
            return text
        first, *rest = text.split(self.processor.placeholder)
        if len(rest) != len(images):
            raise jinja2.TemplateError(f"it writes {len(rest)} of {len(images)} images")
        try:
            return first + "".join(self.processor.text_for(i) + after for i, after in zip(images, rest, strict=True))
        except ValueError as error:
            raise ImageLimitError(f"The model cannot take an image of this shape: {error}.") from error

    def _end_of_turn(self, has_tools: bool) -> list[int]:
        if has_tools and "tool_use" not in self.dialect.own:
            return []
        ids = self.text.encode(self.after_reply([Message("user", "Go on")], has_tools))
        return [token for token in ids if token in self.text.control_ids.values()][:1]


@functools.cache
def load_template(folder: Path, thinking: bool = True, own_syntax: bool = True, image_size: int = 0) -> ChatTemplate:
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
        processor = load_processor(folder, image_size)
        return ChatTemplate(tokenizer, read_context_tokens(folder), stop_ids, thinking, own_syntax, processor)
    except jinja2.TemplateError as error:
        raise UserError(f"model.path: the chat template in {folder} fails: {error}") from error
