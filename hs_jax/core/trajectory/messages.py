"""The words of a conversation, independent of any chat template or wire format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import pydantic

_NOT_STORED = pydantic.Field(exclude=True)


@dataclass(frozen=True)
class ToolSpec:
    """A tool as the model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


def tool_spec(name: str, description: str | None, parameters: dict[str, Any] | None) -> ToolSpec:
    """From a declaration that may leave out its description and its parameters."""
    return ToolSpec(name, description or "", parameters or {"type": "object", "properties": {}})


@dataclass(frozen=True)
class ToolCall:
    """A call as the model wrote it, and what it means whatever the harness names things.

    The canonical fields are None until a harness has resolved the call, and for a name that it does not
    know or a distractor.
    """

    id: str
    name: str
    arguments: Any
    canonical_name: str | None = None
    canonical_arguments: dict[str, Any] | None = None

    @property
    def named_arguments(self) -> dict[str, Any]:
        """Empty if the model wrote anything but an object."""
        return self.arguments if isinstance(self.arguments, dict) else {}


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    # What an endpoint added to its reply and may want back, such as the signature of a thought.
    server_fields: Annotated[dict[str, Any] | None, _NOT_STORED] = field(default=None, compare=False, repr=False)


def final_reply(transcript: Sequence[Message]) -> str:
    return next((message.content for message in reversed(transcript) if message.role == "assistant"), "")


@dataclass(frozen=True)
class Reply:
    """What a chat answers. `unparsed_calls` counts attempted tool calls that could not be read."""

    message: Message
    truncated: bool = False
    unparsed_calls: int = 0
    prompt_tokens: int = 0  # Both are 0 where they are not known.
    reply_tokens: int = 0
    refused: Annotated[bool, _NOT_STORED] = False  # By an endpoint or its content filter, which ends the episode.
    in_thought: bool = False  # It ended before its thought did, so it says and calls nothing.
