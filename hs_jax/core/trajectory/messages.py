"""The words of a conversation, independent of any chat template or wire format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import pydantic

from hs_jax.core.trajectory.images import Image

NOT_TEXT = "[Only text can be shown here.]"  # An agent that opens a picture must be able to go on.
_BREAK = "\n\n"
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
    images: tuple[Image, ...] = field(default=(), repr=False)  # Stored fingerprints hold the repr of a message.


def join_parts(parts: Iterable[str | Image], between: str = _BREAK) -> tuple[str, tuple[Image, ...]]:
    """A message's content, and its images, each of which knows its place in that."""
    texts, images = list[str](), list[Image]()
    for part in parts:
        if isinstance(part, Image):
            images.append(replace(part, at=len(between.join(texts))))
        else:
            texts.append(part)
    return between.join(texts), tuple(images)


def message_of(role: Any, parts: Iterable[str | Image], between: str = _BREAK, **more: Any) -> Message:
    content, images = join_parts(parts, between)
    return Message(role, content, images=images, **more)


def parts_of(message: Message) -> list[str | Image]:
    """The inverse. An image takes the place of the blank line between two texts."""
    images, text = sorted(message.images, key=lambda image: image.at), message.content
    parts: list[str | Image] = [text[: images[0].at] if images else text]
    for image, end in zip(images, [*(image.at for image in images[1:]), len(text)], strict=False):
        parts += [image, text[image.at : end].removeprefix(_BREAK)]
    return list(filter(None, parts))


def without_images(message: Message) -> Message:
    """A line of text stands for each."""
    if not message.images:
        return message
    texts = (part if isinstance(part, str) else NOT_TEXT for part in parts_of(message))
    return replace(message, content=_BREAK.join(texts), images=())


def as_seen(message: Message, sees: bool) -> Message:
    """Models take images from users and from tools only."""
    return message if sees and message.role in ("user", "tool") else without_images(message)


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
