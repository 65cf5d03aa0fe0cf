"""Tool use in plain messages, for chat templates that have no `<tool_call>` form of their own."""

import itertools
import json
from collections.abc import Sequence

from hs_jax.acting.chat.parsing import format_call
from hs_jax.core.trajectory.messages import Message, ToolSpec

_TOOL_PROMPT = """\
# Tools

You can use these tools. Each line describes one, with a JSON Schema for its arguments.

{tools}

To use a tool, write a block like this one and end your reply. The result arrives in the next message.

<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def as_plain_messages(messages: Sequence[Message], tools: Sequence[ToolSpec]) -> list[Message]:
    """The same conversation with only text, and with no role twice in a row, which some templates refuse."""
    plain = [_as_text(message) for message in messages]
    if tools:
        listing = "\n".join(json.dumps(vars(tool), ensure_ascii=False) for tool in tools)
        after_system = int(bool(plain) and plain[0].role == "system")
        plain.insert(after_system, Message("system", _TOOL_PROMPT.format(tools=listing)))
    return [
        Message(role, "\n\n".join(message.content for message in run))
        for role, run in itertools.groupby(plain, key=lambda message: message.role)
    ]


def _as_text(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
    blocks = [format_call(call.name, call.arguments) for call in message.tool_calls]
    return Message(message.role, "\n".join(filter(None, [message.content, *blocks])))
