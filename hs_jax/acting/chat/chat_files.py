"""Reads JSONL chats: each row has `messages`, and optionally `tools` and `reward`."""

from pathlib import Path
from typing import Annotated, Any

import pydantic

from hs_jax.acting.chat.openai_format import MaybeQuoted, WireCalls, WireMessage, WireTools
from hs_jax.core.errors import UserError, validated
from hs_jax.core.files.text import read_json
from hs_jax.core.trajectory.messages import Message, ToolSpec
from hs_jax.core.trajectory.tree import Call


class _Message(WireMessage):
    tool_calls: Annotated[WireCalls, MaybeQuoted] = pydantic.Field(default_factory=list)
    weight: Annotated[int, pydantic.Field(ge=0, le=1)] | None = None  # As in OpenAI's fine-tuning files.


class _Chat(pydantic.BaseModel):
    messages: Annotated[list[_Message], MaybeQuoted]
    tools: Annotated[WireTools, MaybeQuoted] = []
    reward: pydantic.FiniteFloat | None = None


def read_chat(row: Any, where: str, default_tools: tuple[ToolSpec, ...]) -> tuple[tuple[Call, ...], float | None]:
    """A call for each reply that is to be learned, and the chat's reward if it has one."""
    chat = validated(_Chat.model_validate, row, f"{where} is not a chat.")
    tools = tuple(tool.spec() for tool in chat.tools) or default_tools
    calls: list[Call] = []
    pending: list[Message] = []
    for wire in chat.messages:
        if wire.role != "assistant" or wire.weight == 0 or not (calls or pending):
            pending.append(wire.reply().message if wire.role == "assistant" else wire.message())
            continue
        parent = len(calls) - 1 if calls else None
        calls.append(Call(parent, "main", tuple(pending), wire.reply(), () if calls else tools))
        pending = []
    if not calls:
        raise UserError(f"{where} has no assistant reply to learn from.")
    return tuple(calls), chat.reward


def read_tools(path: Path) -> tuple[ToolSpec, ...]:
    validate = pydantic.TypeAdapter(WireTools).validate_python
    tools = validated(validate, read_json(path), f"sft.tools: {path} is not a list of tools.")
    return tuple(tool.spec() for tool in tools)
