"""Messages and tools in the shape of OpenAI's Chat Completions, which endpoints and chat data sets share."""

import json
from typing import Annotated, Any, Literal

import pydantic

from hs_jax.acting.chat.parsing import END_OF_THOUGHT, ParsedReply, parse_reply
from hs_jax.acting.chat.syntax.reading import CLOSE, read_arguments
from hs_jax.core.files.text import parse_json
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall, ToolSpec, tool_spec

Json = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Vendors differ.


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(map(_is_text_part, content)):
        raise ValueError("only text parts are supported")
    return "".join(part["text"] for part in content)


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict) and isinstance(part.get("text"), str) and str(part.get("type", "text")).endswith("text")
    )


def json_list(value: Any) -> Any:
    """Data sets store such lists as strings, to keep one schema for all rows."""
    return parse_json(value or "[]") if isinstance(value, str) else value or []


def _function(value: Any) -> Any:
    """A call or a tool may stand with or without its `function` wrapper."""
    return value | value["function"] if isinstance(value, dict) and isinstance(value.get("function"), dict) else value


Text = Annotated[str, pydantic.BeforeValidator(_join_text_parts)]
MaybeQuoted = pydantic.BeforeValidator(json_list)
_MaybeNull = pydantic.BeforeValidator(lambda value: value or [])


class WireCall(pydantic.BaseModel):
    id: Text = ""
    name: str
    arguments: Any = None


class WireTool(pydantic.BaseModel):
    name: str
    description: Text = ""
    parameters: dict[str, Any] | None = None

    def spec(self) -> ToolSpec:
        return tool_spec(self.name, self.description, self.parameters)


WireCalls = Annotated[list[Annotated[WireCall, pydantic.BeforeValidator(_function)]], _MaybeNull]
WireTools = Annotated[list[Annotated[WireTool, pydantic.BeforeValidator(_function)]], _MaybeNull]


class WireMessage(pydantic.BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    reasoning: Text = pydantic.Field("", validation_alias=pydantic.AliasChoices(*REASONING_KEYS))
    tool_calls: WireCalls = []
    tool_call_id: Text = ""
    function_call: None = None  # The form before `tool_calls` is refused, rather than read as an empty reply.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_empty_reasoning(cls, fields: Any) -> Any:
        """One name for it may stand empty beside another."""
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value or key not in REASONING_KEYS}

    def message(self) -> Message:
        calls = tuple(ToolCall(call.id, call.name, read_arguments(call.arguments or {})) for call in self.tool_calls)
        role = "system" if self.role == "developer" else self.role
        return Message(role, self.content, self.reasoning, calls, self.tool_call_id)

    def reply(self, truncated: bool, has_tools: bool, starts_in_thought: bool) -> Reply:
        """Servers without a parser leave reasoning and calls in the text, and their prompt may open the thought."""
        given = self.message()
        parsed = parse_reply(self.content, starts_in_thought and not (given.reasoning or given.tool_calls), has_tools)
        if not (given.reasoning or parsed.reasoning) and _closes_a_thought(self.content, parsed):
            parsed = parse_reply(self.content, True, has_tools)
        elif truncated and parsed.calls and not (given.reasoning or parsed.reasoning):
            parsed = parse_reply(self.content, has_tools=False)  # They may be drafts, in a thought that never ended.
        known = [(call.name, call.arguments) for call in given.tool_calls]
        calls = (*given.tool_calls, *(ToolCall("", *call) for call in parsed.calls if call not in known))
        content = self.content if parsed.content == self.content.strip() and not calls else parsed.content
        message = Message("assistant", content, given.reasoning or parsed.reasoning, calls)
        # Behind a server's parser, reasoning alone is all that shows of an unfinished thought.
        only_reasoning = bool(given.reasoning) and not (content.strip() or calls)
        return Reply(message, truncated, parsed.unparsed_calls, in_thought=parsed.in_thought or only_reasoning)


def _closes_a_thought(text: str, parsed: ParsedReply) -> bool:
    """The tag may also be merely mentioned. It counts at the start of a line, and after a call, which must not run."""
    before = text.partition(END_OF_THOUGHT)[0]
    return END_OF_THOUGHT in parsed.content and (before.endswith("\n") or (CLOSE in before and bool(parsed.calls)))


def message_to_wire(message: Message) -> dict[str, Any]:
    wire: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_call_id:
        wire["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        wire["tool_calls"] = [_call_to_wire(call) for call in message.tool_calls]
    return wire


def tool_to_wire(tool: ToolSpec) -> dict[str, Any]:
    return {"type": "function", "function": vars(tool)}


def _call_to_wire(call: ToolCall) -> dict[str, Any]:
    # Servers refuse a history with broken arguments, which would turn the model's mistake into an unscored failure.
    arguments = json.dumps(call.named_arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
