"""Gives supervised data its token ids. A prompt and its reply are tokenised as one text, as transformers does it.

A chat's reply is trained after what the model's template makes of the chat up to there. An episode's reply is trained
after the prompt that a run would have built, which keeps every earlier reply as it was.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from enum import StrEnum

import jinja2

from hs_jax.acting.chat.chat_files import Chat
from hs_jax.acting.chat.dialect import ANY_TOOL, HELLO, Json
from hs_jax.acting.chat.openai_format import WireTool, tool_to_wire
from hs_jax.acting.chat.parsing import END_OF_THOUGHT, THOUGHT, opens_a_thought, split_thought
from hs_jax.acting.chat.template import STAND_IN, ChatTemplate
from hs_jax.core.trajectory.messages import Message, Reply
from hs_jax.core.trajectory.tree import Call, Tokens, token_ids, tools_of


class Deviation(StrEnum):
    """A way in which an example is not trained as it was written."""

    THOUGHT = "A thought is left out, since model.thinking is off or the chat template has no place for one"
    MESSAGE = "The chat template leaves out a message, or part of one"
    FIRST_REPLY = "A reply that opens its chat is context only, since nothing asks for it"
    CONTROL = "A control token within a message is tokenised as plain text"
    TOOLS = "The chat template has no <tool_call> form, so tools are written as in a run, in plain messages"


class Tokeniser:
    """For one example. It raises `jinja2.TemplateError` if the template cannot write it."""

    def __init__(self, template: ChatTemplate) -> None:
        self.deviations: set[Deviation] = set()
        self._template, self._dialect = template, template.dialect
        ends = [re.escape(name) for name, token in template.text.control_ids.items() if token in template.stop_ids]
        self._end = re.compile("|".join(ends) or "(?!)")
        self._encode_turn = functools.cache(template.text.encode)

    def episode(self, calls: Sequence[Call]) -> tuple[Call, ...]:
        """Always from the messages, since ids that a call already has may be another tokenizer's."""
        done: list[Call] = []
        texts: dict[int | None, str] = {None: ""}
        for index, call in enumerate(calls):
            tools = [tool_to_wire(tool) for tool in tools_of(calls, index)]
            prompt = self._prompt_in_a_run(texts[call.parent], call.messages, tools)
            texts[index] = prompt + self.reply(call.reply.message, bool(tools))
            call = dataclasses.replace(call, dead=call.dead or _ends_in_thought(call.reply))
            done.append(self._with_tokens(call, done, prompt, texts[index]))
        return tuple(done)

    def chat(self, chat: Chat) -> tuple[Call, ...]:
        """A call for each reply that is trained. Where the template rewrites earlier turns, a new path begins."""
        messages, tools = [self._as_the_template_takes_it(message) for message in chat.messages], self._fit(chat.tools)
        if not self._dialect.has_native_tools and (tools or any(message.tool_calls for message in messages)):
            self.deviations.add(Deviation.TOOLS)
        if 0 in chat.trained:
            self.deviations.add(Deviation.FIRST_REPLY)
        done: list[Call] = []
        seen = 0
        for at in filter(None, chat.trained):
            prompt = self._template.render(messages[:at], tools)
            self._note_what_is_missing(messages[seen:at], prompt)
            header = _before_the_thought(prompt)
            written = self._written_after(header, messages[: at + 1], tools)
            whole = header + written if written else prompt + self.reply(_with_thought_apart(messages[at]), bool(tools))
            call = Call(len(done) - 1 if done else None, "main", (), Reply(messages[at]))
            done.append(self._with_tokens(call, done, prompt, whole))
            seen = at + 1
        return tuple(done)

    def reply(self, message: Message, has_tools: bool) -> str:
        """What a model would write after a prompt to give this reply, with its end token."""
        message, tools = self._without_unwanted_thought(message), [ANY_TOOL] * has_tools
        prompt = self._template.render([HELLO], tools)
        if written := self._written_after(prompt, [HELLO, message], tools):
            return written
        # The template writes a past reply in another way than it asks for one: DeepSeek-R1's cuts out the thought.
        bare = Message("assistant", STAND_IN, tool_calls=message.tool_calls)
        header, _, calls_and_end = self._closed([HELLO, bare], tools).partition(STAND_IN)
        if not (end := self._end.search(calls_and_end)):
            raise jinja2.TemplateError("it ends a reply with no token at which the model could stop")
        if _before_the_thought(header).rstrip() != _before_the_thought(prompt).rstrip():
            raise jinja2.TemplateError("it writes a reply in another way than it asks for one")
        content, reasoning = self._template.text.shield([message.content, message.reasoning], in_reply=True)
        line = "" if prompt.endswith(THOUGHT) else "\n"
        thought = f"{reasoning}{line}{END_OF_THOUGHT}{2 * line}"
        if not opens_a_thought(prompt):
            thought = f"{THOUGHT}\n{thought}" if reasoning else ""
        return thought + (content + calls_and_end[: end.end()]).removeprefix("" if content else "\n")

    def _written_after(self, start: str, messages: Sequence[Message], tools: Sequence[Json]) -> str:
        """The last message as the template writes it, with its end token. Empty if any of it would be lost."""
        whole, reply = self._closed(messages, tools), _with_thought_apart(messages[-1])
        if not (whole.startswith(start) and (end := self._end.search(whole, len(start)))):
            return ""
        written = whole[len(start) : end.end()]
        parts = self._template.text.shield([reply.content, reply.reasoning], in_reply=True)
        return written if all(part.strip() in written for part in parts) else ""

    def _closed(self, messages: Sequence[Message], tools: Sequence[Json]) -> str:
        return self._template.render(messages, tools, generation_prompt=False) + self._missing_end

    @functools.cached_property
    def _missing_end(self) -> str:
        """In GLM's template nothing follows the last reply. The model stops by opening the next turn."""
        last = self._template.render([HELLO, Message("assistant", STAND_IN)], (), generation_prompt=False)
        end = self._end.match(self._template.after_reply([HELLO], False))
        return end[0] if end and last.endswith(STAND_IN) else ""

    def _prompt_in_a_run(self, text: str, messages: Sequence[Message], tools: Sequence[Json]) -> str:
        """`text` is empty, or ends with a reply."""

        def followed_by(new: Sequence[Message]) -> str:
            if not text:
                return self._template.render(new, tools)
            return text + self._end.split(self._template.after_reply(new, bool(tools)), maxsplit=1)[-1]

        pending: list[Message] = []
        for message in messages:
            if message.role == "assistant" and (text or pending):
                text, pending = followed_by(pending) + self.reply(message, bool(tools)), []
            else:
                pending.append(message)
        return followed_by(pending)

    def _with_tokens(self, call: Call, earlier: Sequence[Call], prompt: str, whole: str) -> Call:
        """A token that spans the prompt's end belongs to the reply."""
        if self._template.text.has_shielded(whole):
            self.deviations.add(Deviation.CONTROL)
        ids, before = self._encode(whole), token_ids(earlier, call.parent)
        start = min(len(os.path.commonprefix([self._encode(prompt), ids])), len(ids) - 1)  # noqa: RUF071 (no paths)
        goes_on = ids[:start][: len(before)] == before
        sampled = ids[start:]
        if call.reply.truncated and len(sampled) > 1:  # It did not end there, so the end token is not taught.
            sampled = sampled[:-1]
        tokens = Tokens(tuple(ids[len(before) * goes_on : start]), tuple(sampled), (0.0,) * len(sampled), 0)
        return dataclasses.replace(call, parent=call.parent if goes_on else None, tokens=tokens)

    def _encode(self, text: str) -> list[int]:
        """Turn by turn, each with the end token before it, so that a long chat is tokenised only once."""
        ends = list(self._end.finditer(text))
        starts, stops = [0, *(end.start() for end in ends)], [*(end.end() for end in ends), len(text)]
        first, *later = (self._encode_turn(text[start:stop]) for start, stop in zip(starts, stops, strict=True))
        return [*first, *(token for turn in later for token in turn[1:])]

    def _as_the_template_takes_it(self, message: Message) -> Message:
        apart = self._dialect.needs_thought_apart
        return self._without_unwanted_thought(_with_thought_apart(message) if apart else message)

    def _without_unwanted_thought(self, message: Message) -> Message:
        if not message.reasoning or self._dialect.has_place_for_thought:
            return message
        self.deviations.add(Deviation.THOUGHT)
        return dataclasses.replace(message, reasoning="")

    def _fit(self, tools: Sequence[Json]) -> Sequence[Json]:
        """As they are written, unless the template needs a part that they leave out."""
        try:
            self._template.render([HELLO], tools)
        except jinja2.TemplateError:
            return [tool_to_wire(WireTool.model_validate(tool["function"]).spec()) for tool in tools]
        return tools

    def _note_what_is_missing(self, messages: Sequence[Message], prompt: str) -> None:
        said = (message.content for message in messages if message.role in ("system", "user"))
        if any(self._template.text.shield(text).strip() not in prompt for text in said):
            self.deviations.add(Deviation.MESSAGE)


def _ends_in_thought(reply: Reply) -> bool:
    """Such a reply would be taught with an end to its thought. Not every stored one has the flag."""
    return reply.in_thought or (reply.truncated and not (reply.message.content or reply.message.tool_calls))


def _before_the_thought(prompt: str) -> str:
    for tag in (END_OF_THOUGHT, THOUGHT):
        if prompt.rstrip().endswith(tag):
            prompt = prompt.rstrip().removesuffix(tag)
    return prompt


def _with_thought_apart(message: Message) -> Message:
    if message.role != "assistant" or message.reasoning or END_OF_THOUGHT not in message.content:
        return message
    thought = split_thought(message.content, starts_in_thought=THOUGHT not in message.content)
    return dataclasses.replace(message, content=thought.rest.lstrip("\n"), reasoning=thought.reasoning)
