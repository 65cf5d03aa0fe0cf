"""What a model's chat template can write, found by trying it, and what we put before it to supply the rest.

The additions are Jinja too, so an export carries them, and prompts under transformers as the model did here.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from hs_jax.acting.chat.openai_format import REASONING_KEYS, Json, tool_to_wire
from hs_jax.acting.chat.parsing import END_OF_THOUGHT, THOUGHT, parse_reply
from hs_jax.acting.chat.syntax.hermes import HERMES
from hs_jax.acting.chat.syntax.llama import LLAMA
from hs_jax.acting.chat.syntax.reading import ToolSyntax
from hs_jax.acting.chat.syntax.xml import XML
from hs_jax.core.trajectory.messages import Message, ToolCall, parts_of, tool_spec

ANY_TOOL = tool_to_wire(tool_spec("probe", "probe-tool", None))
HELLO = Message("user", "Hello")
_PROBE = ToolCall("call0", "probe", {"key": "value"})
_DATE = "26 Jul 2024"  # Llama 3.2 would print today's, so prompts would vary by day.


class Dialect:
    def __init__(self, tokenizer: Any, thinking: bool, own_syntax: bool = True) -> None:
        """Without `own_syntax` calls are in Hermes form, by the fallback prompt if the template writes another."""
        self._tokenizer, given = tokenizer, tokenizer.chat_template
        self._variables = {"enable_thinking": thinking, "date_string": _DATE}
        # By name. As in transformers, `tool_use` serves when there are tools, and else `default`.
        self.own: Mapping[str, str] = given if isinstance(given, dict) else {"default": given}
        if "default" not in self.own:
            raise jinja2.TemplateError(f"none of {', '.join(self.own)} is named default")
        self._sources = self.own
        native = self._syntax_among((HERMES, XML, LLAMA) if own_syntax else (HERMES,))
        self.syntax, self.has_native_tools = native or HERMES, bool(native)
        if native is LLAMA and not self._try([HELLO, Message("assistant", "", tool_calls=(_PROBE,) * 2)], [ANY_TOOL]):
            several = (Path(__file__).with_name("syntax") / "llama.jinja").read_text()
            self._sources = {name: several + source for name, source in self.own.items()}
        elif not native:
            alternate = f"{{%- set roles_must_alternate = {json.dumps(not self._try([HELLO, HELLO]))} -%}}\n"
            fallback = Path(__file__).with_name("fallback.jinja").read_text()
            self._sources = {"default": alternate + fallback + self.own["default"]}
        self._probe_thoughts(thinking)

    def render(self, messages: Sequence[Json], tools: Sequence[Json], generation_prompt: bool, **variables: Any) -> str:
        source = self._sources.get("tool_use" if tools else "default", self._sources["default"])
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(messages),
                    tools=list(tools) or None,
                    chat_template=source,
                    add_generation_prompt=generation_prompt,
                    tokenize=False,
                    **variables or self._variables,
                )
            )
        except (TypeError, AttributeError) as error:  # It met a schema or arguments of a shape that it does not expect.
            raise jinja2.TemplateError(str(error)) from error

    def markup(self) -> str:
        """A text that holds every tag that the template can write. Some put them together from parts."""
        chat = [HELLO, Message("assistant", "Hi"), HELLO]
        return "".join([*self._sources.values(), self._try(chat), self._try([Message("system", "Hi"), *chat])])

    def standalone(self) -> dict[str, str]:
        """Templates, by name, that need none of our variables."""
        hello, defaults = [as_json(HELLO)], ""
        for name, value in self._variables.items():
            others = {other: given for other, given in self._variables.items() if other != name}
            if self.render(hello, (), True, **others) != self.render(hello, (), True):
                defaults += f"{{%- set {name} = {name} | default({json.dumps(value)}) %}}\n"
        return {name: defaults + source for name, source in self._sources.items()}

    def _probe_thoughts(self, thinking: bool) -> None:
        shows = "probe-thought" in self._try([HELLO, Message("assistant", "Hi", "probe-thought")])
        knows = shows or any(tag in source for tag in (THOUGHT, END_OF_THOUGHT) for source in self.own.values())
        shut = self.render([as_json(HELLO)], (), True).rstrip().endswith(END_OF_THOUGHT)
        self.has_place_for_thought = knows and thinking and (shows or not shut)
        # To any other template, a thought in a reply's text is just text, or it takes the thought out by itself.
        doubles = self._try([HELLO, Message("assistant", f"{THOUGHT}Hm{END_OF_THOUGHT}Hi")]).count(END_OF_THOUGHT) > 1
        self.needs_thought_apart = doubles or (knows and not self.has_place_for_thought)

    def _syntax_among(self, known: Sequence[ToolSyntax]) -> ToolSyntax | None:
        """The first that reads back a call which the template wrote, if that also shows tools and results."""
        chat = [HELLO, Message("assistant", "", tool_calls=(_PROBE,)), Message("tool", "probe-result")]
        text = self._try(chat, [ANY_TOOL]).partition("probe-tool")[2]
        likely = (syntax for syntax in known if "probe-result" in text and syntax.sign in text)
        call = _PROBE.name, _PROBE.arguments
        return next((syntax for syntax in likely if call in parse_reply(text, syntax=syntax).calls), None)

    def _try(self, messages: Sequence[Message], tools: Sequence[Json] = ()) -> str:
        """Empty if the template refuses."""
        with contextlib.suppress(jinja2.TemplateError):
            return self.render([as_json(message) for message in messages], tools, False)
        return ""


def as_json(message: Message) -> Json:
    fields: Json = {"role": message.role, "content": message.content}
    if message.images:
        parts = parts_of(message)
        fields["content"] = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
    if message.reasoning:
        fields |= dict.fromkeys(REASONING_KEYS, message.reasoning)
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return fields
