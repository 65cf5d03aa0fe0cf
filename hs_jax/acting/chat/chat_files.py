"""Reads JSONL chats: each row has `messages`, and optionally `tools` and `reward`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import pydantic

from hs_jax.acting.chat.chat_images import has_image_parts, take_images
from hs_jax.acting.chat.openai_format import Json, MaybeQuoted, WireCalls, WireMessage, WireTools, json_list
from hs_jax.acting.chat.padding import as_declared, is_padded, without_nulls
from hs_jax.acting.chat.parsing import parse_reply
from hs_jax.core.errors import UserError, validated
from hs_jax.core.files.text import read_json
from hs_jax.core.trajectory.messages import Message, ToolSpec

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "function": "tool", "ipython": "tool"}
# The names under which OpenAI's files and other trainers say whether a message is trained. `masked` is the reverse.
_WEIGHTS = (
    *("weight", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale"),
    *("train", "training", "trainable", "masked"),
)
_read_flag = pydantic.TypeAdapter(bool).validate_python


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]  # A thought or a call that a reply has in its text stays there.
    trained: tuple[int, ...]  # Which of them are replies to learn.
    tools: tuple[Json, ...]  # As written, each within its `function` wrapper.
    reward: float | None
    unused_keys: frozenset[str]
    lost_nulls: bool = field(compare=False)  # Some were taken out of its arguments, as padding.
    unread_images: str = ""  # Why those that the row lists could not be read.


class _Message(WireMessage, extra="allow"):
    tool_calls: Annotated[WireCalls, MaybeQuoted] = pydantic.Field(default_factory=list)

    @pydantic.field_validator("role", mode="before")
    @classmethod
    def _in_any_spelling(cls, role: Any) -> Any:
        return _ROLES.get(name := role.strip().lower(), name) if isinstance(role, str) else role

    @pydantic.model_validator(mode="after")
    def _has_whole_weights(self) -> "_Message":
        self.is_trained()
        return self

    def is_trained(self) -> bool:
        flags = {key: value for key, value in _given(self).items() if key in _WEIGHTS}
        try:
            said = {_read_flag(value) != (key == "masked") for key, value in flags.items()}
        except ValueError:
            raise ValueError(f"a message is trained whole or not at all, so {flags} must be 0 or 1") from None
        return self.role == "assistant" and False not in said

    def as_written(self, tools: Sequence[Json] | None) -> Message:
        """With `tools`, arguments lose their padding. A call that is also in the text stays only there."""
        message, calls = self.message(), []
        in_text = parse_reply(message.content).calls if message.tool_calls else []
        for call, given in zip(message.tool_calls, self.tool_calls, strict=True):
            if tools is not None and not isinstance(given.arguments, str):
                call = replace(call, arguments=as_declared(call.arguments, call.name, tools))
            calls += [call] * ((call.name, call.arguments) not in in_text)
        return replace(message, tool_calls=tuple(calls))

    def unused_keys(self) -> list[str]:
        used = _WEIGHTS if self.role == "assistant" else ()
        return [f"{key} ({self.role})" for key in _given(self) if key not in used]


class _Chat(pydantic.BaseModel, extra="allow"):
    messages: Annotated[list[_Message], MaybeQuoted]
    tools: Annotated[WireTools, MaybeQuoted] = []
    reward: pydantic.FiniteFloat | None = None


def read_chat(row: Any, where: str, default_tools: tuple[Json, ...], folder: Path = Path()) -> Chat:
    """The paths of its images start at `folder`."""
    try:
        (row, images), unread_images = take_images(row, folder, where), ""
    except UserError as error:
        if has_image_parts(row):
            raise
        images, unread_images = {}, str(error)  # A model without vision can still learn from its text.
    padded = is_padded(row)
    row = without_nulls(row) if padded else row
    chat = validated(_Chat.model_validate, row, f"{where} is not a chat.")
    trained = tuple(index for index, message in enumerate(chat.messages) if message.is_trained())
    if not any(trained):
        raise UserError(f"{where} has no assistant reply to learn from.")
    tools = _wrapped(json_list(row.get("tools"))) or default_tools
    messages = tuple(message.as_written(tools if padded else None) for message in chat.messages)
    return Chat(
        messages=tuple(replace(one, images=images[at]) if at in images else one for at, one in enumerate(messages)),
        trained=trained,
        unread_images=unread_images,
        tools=tools,
        reward=chat.reward,
        unused_keys=frozenset(_given(chat)).union(*(message.unused_keys() for message in chat.messages)),
        lost_nulls=padded and messages != tuple(message.as_written(None) for message in chat.messages),
    )


def read_tools(path: Path) -> tuple[tuple[Json, ...], tuple[ToolSpec, ...]]:
    """As written, and as understood."""
    written = read_json(path)
    tools = validated(
        pydantic.TypeAdapter(WireTools).validate_python, written, f"sft.tools: {path} is not a list of tools."
    )
    return _wrapped(written or []), tuple(tool.spec() for tool in tools)


def _given(record: pydantic.BaseModel) -> Json:
    """The keys beyond its fields."""
    return {key: value for key, value in (record.model_extra or {}).items() if value is not None}


def _wrapped(tools: list[Json]) -> tuple[Json, ...]:
    return tuple(
        tool
        if isinstance(tool.get("function"), dict)
        else {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        for tool in tools
    )
