"""Messages and tools in the shape of OpenAI's Chat Completions, which endpoints and chat data sets share."""

import json
from typing import Annotated, Any, Literal

import pydantic

from hs_jax.acting.chat.parsing import parse_reply, read_arguments
from hs_jax.core.files.text import parse_json
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall, ToolSpec, tool_spec


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text parts are supported")
    return "".join(part["text"] for part in content)


def _json_list(value: Any) -> Any:
    """Data sets store such lists as strings, to keep one schema for all rows."""
    return parse_json(value or "[]") if isinstance(value, str) else value or []


def _function(value: Any) -> Any:
    """A call or a tool may stand with or without its `function` wrapper."""
    return value | value["function"] if isinstance(value, dict) and isinstance(value.get("function"), dict) else value


Text = Annotated[str, pydantic.BeforeValidator(_join_text_parts)]
MaybeQuoted = pydantic.BeforeValidator(_json_list)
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
    reasoning: Text = pydantic.Field("", validation_alias=pydantic.AliasChoices("reasoning_content", "reasoning"))
    tool_calls: WireCalls = []
    tool_call_id: Text = ""
    function_call: None = None  # The form before `tool_calls` is refused, rather than read as an empty reply.

    def message(self) -> Message:
        calls = tuple(ToolCall(call.id, call.name, read_arguments(call.arguments or {})) for call in self.tool_calls)
        role = "system" if self.role == "developer" else self.role
        return Message(role, self.content, self.reasoning, calls, self.tool_call_id)

    def reply(self, truncated: bool = False, has_tools: bool = True) -> Reply:
        """Data sets, and servers without a parser, leave reasoning and calls in the text."""
        given = self.message()
        opened_by_the_prompt = "\n</think>" in self.content and not given.reasoning
        parsed = parse_reply(self.content, opened_by_the_prompt, has_tools)
        known = [(call.name, call.arguments) for call in given.tool_calls]
        calls = (*given.tool_calls, *(ToolCall("", *call) for call in parsed.calls if call not in known))
        content = self.content if parsed.content == self.content.strip() and not calls else parsed.content
        message = Message("assistant", content, given.reasoning or parsed.reasoning, calls)
        return Reply(message, truncated, parsed.unparsed_calls)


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
