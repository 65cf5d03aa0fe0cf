"""Reads JSONL chats: each row has `messages`, and optionally `tools` and `reward`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import pydantic

from hs_jax.acting.chat.dialect import Json
from hs_jax.acting.chat.openai_format import MaybeQuoted, WireCalls, WireMessage, WireTools, json_list
from hs_jax.acting.chat.padding import without_padding
from hs_jax.acting.chat.parsing import parse_reply
from hs_jax.core.errors import UserError, validated
from hs_jax.core.files.text import read_json
from hs_jax.core.trajectory.messages import Message, ToolSpec

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "function": "tool", "ipython": "tool"}
# The names under which OpenAI's files and other trainers say whether a message is trained. `masked` is the reverse.
_WEIGHTS = (
    "weight",
    "loss",
    "loss_mask",
    "step_loss_mask",
    "loss_weight",
    "loss_scale",
    "train",
    "training",
    "trainable",
)
_read_flag = pydantic.TypeAdapter(bool).validate_python


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]  # A thought or a call that a reply has in its text stays there.
    trained: tuple[int, ...]  # Which of them are replies to learn.
    tools: tuple[Json, ...]  # As written, each within its `function` wrapper.
    reward: float | None
    unused_keys: frozenset[str]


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
        flags = {key: value for key, value in (self.model_extra or {}).items() if key in (*_WEIGHTS, "masked")}
        try:
            said = {_read_flag(value) != (key == "masked") for key, value in flags.items()}
        except ValueError:
            raise ValueError(f"a message is trained whole or not at all, so {flags} must be 0 or 1") from None
        return self.role == "assistant" and False not in said

    def as_written(self) -> Message:
        """Some data sets have a call both in the text and in `tool_calls`."""
        message = self.message()
        in_text = parse_reply(message.content).calls if message.tool_calls else []
        return replace(message, tool_calls=tuple(c for c in message.tool_calls if (c.name, c.arguments) not in in_text))

    def unused_keys(self) -> list[str]:
        used = (*_WEIGHTS, "masked") if self.role == "assistant" else ()
        return [f"{key} ({self.role})" for key in self.model_extra or () if key not in used]


class _Chat(pydantic.BaseModel, extra="allow"):
    messages: Annotated[list[_Message], MaybeQuoted]
    tools: Annotated[WireTools, MaybeQuoted] = []
    reward: pydantic.FiniteFloat | None = None


def read_chat(row: Any, where: str, default_tools: tuple[Json, ...]) -> Chat:
    row = without_padding(row)
    chat = validated(_Chat.model_validate, row, f"{where} is not a chat.")
    trained = tuple(index for index, message in enumerate(chat.messages) if message.is_trained())
    if not any(trained):
        raise UserError(f"{where} has no assistant reply to learn from.")
    return Chat(
        messages=tuple(message.as_written() for message in chat.messages),
        trained=trained,
        tools=_wrapped(json_list(row.get("tools"))) or default_tools,
        reward=chat.reward,
        unused_keys=frozenset(chat.model_extra or ()).union(*(message.unused_keys() for message in chat.messages)),
    )


def read_tools(path: Path) -> tuple[tuple[Json, ...], tuple[ToolSpec, ...]]:
    """As written, and as understood."""
    written = read_json(path)
    tools = validated(
        pydantic.TypeAdapter(WireTools).validate_python, written, f"sft.tools: {path} is not a list of tools."
    )
    return _wrapped(written or []), tuple(tool.spec() for tool in tools)


def _wrapped(tools: list[Json]) -> tuple[Json, ...]:
    return tuple(
        tool
        if isinstance(tool.get("function"), dict)
        else {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        for tool in tools
    )
