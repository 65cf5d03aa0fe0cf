"""An episode's messages in the shapes that graders and judges read. Tools go by their canonical names."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from hs_jax.core.trajectory.messages import Message, ToolCall

Named = tuple[str, dict[str, Any]]


def canonical(call: ToolCall) -> Named:
    return call.canonical_name or call.name, call.canonical_arguments or {}


def as_in_openclaw(call: ToolCall) -> Named:
    """OpenClaw has `exec`, and `read`, `write` and `edit` where we have one file tool."""
    name, arguments = canonical(call)
    if name == "file_editor" and arguments.get("action") in ("read", "write", "edit"):
        return arguments["action"], {key: value for key, value in arguments.items() if key != "action"}
    return "exec" if name == "execute_bash" else name, arguments


def openclaw_events(transcript: Sequence[Message], named: Callable[[ToolCall], Named]) -> list[dict[str, Any]]:
    def event(message: Message) -> dict[str, Any]:
        content: list[dict[str, Any]] = [{"type": "text", "text": message.content}] if message.content else []
        calls = map(named, message.tool_calls)
        content += [{"type": "toolCall", "name": name, "arguments": arguments} for name, arguments in calls]
        role = "toolResult" if message.role == "tool" else message.role
        return {"type": "message", "message": {"role": role, "content": content}}

    return [event(message) for message in transcript if message.role != "system"]


def call_as_text(name: str, arguments: Any) -> str:
    return f"{name}({json.dumps(arguments, ensure_ascii=False)})"
