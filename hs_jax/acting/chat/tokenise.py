"""Gives supervised data its token ids. A prompt and its reply are tokenised as one text, as transformers does it.

A chat gets the ids that the model's template makes of it. Where that drops an earlier reply's thought, the chat up to
that reply becomes a path of its own. An episode is prompted as a run would prompt it, with every reply as it was.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import jinja2

from hs_jax.acting.chat.chat_files import Chat
from hs_jax.acting.chat.dialect import ANY_TOOL, HELLO
from hs_jax.acting.chat.openai_format import Json, WireTool, tool_to_wire
from hs_jax.acting.chat.parsing import END_OF_THOUGHT, THOUGHT, opens_a_thought, parse_reply, split_thought
from hs_jax.acting.chat.syntax.hermes import HERMES
from hs_jax.acting.chat.template import STAND_IN, ChatTemplate
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall, ToolSpec, parts_of
from hs_jax.core.trajectory.tree import Call, Tokens, tokens_of, tools_of

_THOUGHT_TAG = re.compile(f"{THOUGHT}|{END_OF_THOUGHT}")


class Deviation(StrEnum):
    """A way in which an example is not trained as it was written."""

    THOUGHT = "A thought is left out, since model.thinking is off or the chat template has no place for one"
    MESSAGE = "The chat template leaves out a message, or part of one"
    FIRST_REPLY = "A reply that opens its chat is context only, since nothing asks for it"
    CONTROL = "A control token within a message is tokenised as plain text"
    TOOLS = "The chat template's own tool calls are not used, so tools are written as in a run, in plain messages"
    IMAGE = "A line of text stands for an image, since the model has no vision tower or takes none in that role"
    MENDED = "A late system message, a missing user message or broken arguments are mended to suit the chat template"


class _Span(NamedTuple):
    """A reply within a rendered chat."""

    message: int
    start: int
    stop: int  # After its end token.
    thought_tags: str  # With which its own prompt would go on from `start`.


class Tokeniser:
    """For one example. It raises `jinja2.TemplateError` if the template cannot write it."""

    def __init__(self, template: ChatTemplate) -> None:
        self.deviations: set[Deviation] = set()
        self._template, self._dialect = template, template.dialect
        ends = [re.escape(name) for name, token in template.text.control_ids.items() if token in template.stop_ids]
        self._end = re.compile("|".join(ends) or "(?!)")

    def episode(self, calls: Sequence[Call]) -> tuple[Call, ...]:
        """Always from the messages, since ids that a call already has may be another tokenizer's."""
        done: list[Call] = []
        ends: dict[int | None, str] = {None: ""}
        for index, call in enumerate(calls):
            tools, end = [tool_to_wire(tool) for tool in tools_of(calls, index)], ends[call.parent]
            prompt = self._prompt_in_a_run(end, call.messages, tools)
            reply = self.reply(call.reply.message, bool(tools))
            before = [] if call.parent is None else [HELLO, Message("assistant", STAND_IN)]
            if self._template.needs_mending([*before, *call.messages, call.reply.message], tools):
                self.deviations.add(Deviation.MENDED)
            ends[index] = self._end.findall(reply)[-1]
            has_end = call.parent is not None and tokens_of(done[call.parent]).sampled[-1] in self._template.stop_ids
            tokens = self._tokens(prompt, prompt + reply, has_end, call.messages)
            if call.reply.truncated and len(tokens.sampled) > 1:  # It did not end there, so the end is not taught.
                tokens = dataclasses.replace(tokens, sampled=tokens.sampled[:-1], logprobs=tokens.logprobs[:-1])
            done.append(dataclasses.replace(call, tokens=tokens, dead=call.dead or _ends_in_thought(call.reply)))
        return tuple(done)

    def chat(self, chat: Chat) -> tuple[Call, ...]:
        """A call for each reply that is trained, in their order."""
        tools, specs = self._fit(chat.tools), [_spec(tool) for tool in chat.tools]
        messages = [self._as_the_template_takes_it(self._in_own_syntax(message, specs)) for message in chat.messages]
        if not self._dialect.has_native_tools and (tools or any(message.tool_calls for message in messages)):
            self.deviations.add(Deviation.TOOLS)
        if 0 in chat.trained:
            self.deviations.add(Deviation.FIRST_REPLY)
        trained, done = list(filter(None, chat.trained)), dict[int, Call]()
        while left := [at for at in trained if at not in done]:
            text, spans = self._path(messages[: left[-1] + 1], tools)
            parent, begin, seen = None, 0, 0
            for span in (span for span in spans if span.message in left):
                prompt = text[begin : span.start] + span.thought_tags
                tokens = self._tokens(
                    prompt, text[begin : span.stop], parent is not None, messages[seen : span.message]
                )
                done[span.message] = Call(parent, "main", (), Reply(messages[span.message]), tokens=tokens)
                parent, seen = trained.index(span.message), span.message
                begin = span.stop - len(self._end.findall(text, span.start, span.stop)[-1])
        return tuple(done[at] for at in trained)

    def reply(self, message: Message, has_tools: bool) -> str:
        """What a model would write after a prompt to give this reply, with its end token."""
        message, tools = self._without_unwanted_thought(message), [ANY_TOOL] * has_tools
        prompt = self._template.render([HELLO], tools)
        if written := self._found(message, self._closed([HELLO, message], tools), prompt):
            return written
        # The template writes a past reply in another way than it asks for one: DeepSeek-R1's cuts out the thought.
        bare = Message("assistant", STAND_IN, tool_calls=message.tool_calls)
        header, _, calls_and_end = self._closed([HELLO, bare], tools).partition(STAND_IN)
        if not (end := self._end.search(calls_and_end)):
            raise jinja2.TemplateError("it ends a reply with no token at which the model could stop")
        if _before_the_thought(header).rstrip() != _before_the_thought(prompt).rstrip():
            raise jinja2.TemplateError("it writes a reply in another way than it asks for one")
        if not all(self._template.text.shield(name, True) in calls_and_end for name in _names(message)):
            raise jinja2.TemplateError("it leaves out a tool call. It may need the chat's tools to be listed")
        content, reasoning = self._template.text.shield([message.content, message.reasoning], in_reply=True)
        line = "" if prompt.endswith(THOUGHT) else "\n"
        thought = f"{reasoning}{line}{END_OF_THOUGHT}{2 * line}"
        if not opens_a_thought(prompt):
            thought = f"{THOUGHT}\n{thought}" if reasoning else ""
        return thought + (content + calls_and_end[: end.end()]).removeprefix("" if content else "\n")

    def _path(self, messages: Sequence[Message], tools: Sequence[Json]) -> tuple[str, list[_Span]]:
        """The text of a chat that ends with a reply, and the replies that are whole in it. The last always is."""
        *history, last = messages
        prompt = self._template.render(history, tools)
        self._note_what_is_missing(history, prompt)
        if self._template.needs_mending(messages, tools):
            self.deviations.add(Deviation.MENDED)
        header = _before_the_thought(prompt)
        written = self._found(last, self._closed(messages, tools), header)
        text = header + written if written else prompt + self.reply(_with_thought_apart(last), bool(tools))
        span = _Span(len(history), len(header), len(text), prompt[len(header) :])
        return text, [*self._earlier_replies(history, tools, header), span]

    def _earlier_replies(self, messages: Sequence[Message], tools: Sequence[Json], text: str) -> Iterator[_Span]:
        """Follows the text for as long as all between its replies is what a run would put there."""
        position, seen = 0, 0
        for at in (at for at, message in enumerate(messages) if at and message.role == "assistant"):
            new = messages[seen:at]
            asking = self._between(new, bool(tools)) if seen else self._template.render(new, tools)
            start = position + len(header := _before_the_thought(asking))
            if not (text.startswith(header, position) and (end := self._end.search(text, start))):
                return
            if self._found(messages[at], text[start : end.end()]):
                yield _Span(at, start, end.end(), asking[len(header) :])
            position, seen = end.end(), at + 1

    def _found(self, reply: Message, text: str, start: str = "") -> str:
        """What follows `start` in `text`, with its end token. Empty unless all of `reply` is there."""
        if not (text.startswith(start) and (end := self._end.search(text, len(start)))):
            return ""
        reply, rest = _with_thought_apart(reply), _THOUGHT_TAG.sub("", text[len(start) : end.start()])
        for part in self._template.text.shield([reply.reasoning, reply.content, *_names(reply)], in_reply=True):
            if (words := _THOUGHT_TAG.sub("", part).strip()) not in rest:
                return ""
            rest = rest.replace(words, "", 1)  # Or a thought that the answer repeats would seem to be there.
        return text[len(start) : end.end()]

    def _between(self, messages: Sequence[Message], has_tools: bool) -> str:
        """From after a reply's end token to the start of the next reply."""
        return self._end.split(self._template.after_reply(messages, has_tools), maxsplit=1)[-1]

    def _closed(self, messages: Sequence[Message], tools: Sequence[Json]) -> str:
        return self._template.render(messages, tools, generation_prompt=False) + self._missing_end

    @functools.cached_property
    def _missing_end(self) -> str:
        """In GLM's template nothing follows the last reply. The model stops by opening the next turn."""
        last = self._template.render([HELLO, Message("assistant", STAND_IN)], (), generation_prompt=False)
        end = self._end.match(self._template.after_reply([HELLO], False))
        return end[0] if end and last.endswith(STAND_IN) else ""

    def _prompt_in_a_run(self, text: str, messages: Sequence[Message], tools: Sequence[Json]) -> str:
        """`text` is empty, or the end token of the reply before."""

        def followed_by(new: Sequence[Message]) -> str:
            return text + self._between(new, bool(tools)) if text else self._template.render(new, tools)

        pending: list[Message] = []
        for message in messages:
            if message.role == "assistant" and (text or pending):
                text, pending = followed_by(pending) + self.reply(message, bool(tools)), []
            else:
                pending.append(message)
        return followed_by(pending)

    def _tokens(self, prompt: str, whole: str, has_end: bool, asking: Sequence[Message]) -> Tokens:
        """A token that spans the prompt's end belongs to the reply.

        After a reply, the texts begin with its end token, which affects the next. With `has_end` that reply holds it.
        """
        if self._template.text.has_shielded(whole):
            self.deviations.add(Deviation.CONTROL)
        asked, ids = self._template.text.encode(prompt), self._template.text.encode(whole)
        start = min(len(os.path.commonprefix([asked, ids])), len(ids) - 1)  # noqa: RUF071 (these are no paths)
        images = tuple(self._template.find_images(context := tuple(ids[has_end:start]), asking))
        if len(images) < sum(len(message.images) for message in asking):
            self.deviations.add(Deviation.IMAGE)
        return Tokens(context, tuple(ids[start:]), (0.0,) * (len(ids) - start), weight_version=0, images=images)

    def _in_own_syntax(self, message: Message, tools: Sequence[ToolSpec]) -> Message:
        """Data sets often have Hermes calls in a reply's text, which a run of this model could not read."""
        syntax = self._dialect.syntax
        if syntax is HERMES or message.role != "assistant" or not (tools or message.tool_calls):
            return message
        hermes = parse_reply((apart := _with_thought_apart(message)).content)
        if hermes.calls:
            calls = (*(ToolCall("", *call) for call in hermes.calls), *message.tool_calls)
            return dataclasses.replace(apart, content=hermes.content, tool_calls=calls)
        in_text = parse_reply(apart.content, syntax=syntax, tools=tools).calls
        calls = tuple(call for call in message.tool_calls if (call.name, call.arguments) not in in_text)
        return dataclasses.replace(message, tool_calls=calls)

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
            return [tool_to_wire(_spec(tool)) for tool in tools]
        return tools

    def _note_what_is_missing(self, messages: Sequence[Message], prompt: str) -> None:
        said = (part for message in messages if message.role in ("system", "user") for part in parts_of(message))
        if any(self._template.text.shield(text).strip() not in prompt for text in said if isinstance(text, str)):
            self.deviations.add(Deviation.MESSAGE)


def _spec(tool: Json) -> ToolSpec:
    return WireTool.model_validate(tool["function"]).spec()


def _names(reply: Message) -> list[str]:
    """Of the tools that it calls, as far as JSON leaves them as they are."""
    return [call.name for call in reply.tool_calls if re.fullmatch(r"[\w.-]+", call.name, re.ASCII)]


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
