"""Anthropic's Messages."""

import json
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic

from hs_jax.acting.proxy import wire
from hs_jax.acting.proxy.wire import Json, OverflowRefusalError, Parts, RefusalError, event
from hs_jax.core.trajectory.messages import NOT_TEXT, Message, Reply, ToolCall, message_of, tool_spec

_BILLING_LINE = "x-anthropic-billing-header"  # It changes with each request, so no two would share a prefix.
_ERRORS = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


class _Block(pydantic.BaseModel):
    type: str = "text"
    text: str = NOT_TEXT
    source: Any = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: Parts = ()


_Blocks = Annotated[list[_Block], pydantic.BeforeValidator(lambda v: [{"text": v}] if isinstance(v, str) else v or [])]


class _Message(pydantic.BaseModel):
    role: Literal["system", "user", "assistant"]
    content: _Blocks


class _Tool(pydantic.BaseModel):
    name: str
    description: str | None = None
    input_schema: Json | None = None  # None for a tool that the vendor defines or runs.


class _Request(pydantic.BaseModel):
    model: str = "policy"
    system: _Blocks = []
    messages: list[_Message]
    tools: list[_Tool] | None = None
    stream: bool | None = None


class Messages:
    def __init__(self, body: object) -> None:
        request = _Request.model_validate(body)
        self.messages = [
            *(Message("system", block.text) for block in request.system if not block.text.startswith(_BILLING_LINE)),
            *(message for given in request.messages for message in _messages(given)),
        ]
        self.tools = [
            tool_spec(tool.name, tool.description, tool.input_schema)
            for tool in request.tools or []
            if tool.input_schema is not None
        ]
        self.streams = bool(request.stream)
        self._model = request.model

    def answer(self, reply: Reply) -> Json:
        message = reply.message
        return {
            **{"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": self._model},
            "content": list(_blocks(message)),
            "stop_reason": "tool_use" if message.tool_calls else "max_tokens" if reply.truncated else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.reply_tokens},
        }

    def keep_alive(self) -> str:
        return _event("ping")

    def events(self, reply: Reply) -> Iterator[str]:
        whole = self.answer(reply)
        so_far = {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 0}}
        yield _event("message_start", message=whole | so_far)
        for index, block in enumerate(whole["content"]):
            blank, deltas = _in_steps(block)
            yield _event("content_block_start", index=index, content_block=block | blank)
            yield from (_event("content_block_delta", index=index, delta=delta) for delta in deltas)
            yield _event("content_block_stop", index=index)
        ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield _event("message_delta", delta=ending, usage=whole["usage"])
        yield _event("message_stop")

    def error_event(self, refusal: RefusalError) -> str:
        return event(anthropic_error(refusal), named=True)


def anthropic_error(refusal: RefusalError) -> Json:
    message = str(refusal)
    if isinstance(refusal, OverflowRefusalError):
        message = f"prompt is too long: {refusal.tokens} tokens > {refusal.limit - 1} maximum"
    return {"type": "error", "error": {"type": _ERRORS.get(refusal.status, "api_error"), "message": message}}


def _messages(given: _Message) -> Iterator[Message]:
    """Results stand as blocks of a user's message, before its text."""
    parts, thoughts, calls = [], [], []
    for block in given.content:
        if block.type == "tool_result":
            yield message_of("tool", block.content, tool_call_id=block.tool_use_id)
        elif block.type == "tool_use":
            calls.append(ToolCall(block.id, block.name, block.input))
        elif block.type.endswith("thinking"):
            thoughts.append(block.thinking)
        else:
            parts.append(wire.read_part({"type": block.type, "source": block.source} if block.source else block.text))
    if parts or given.role == "assistant":
        yield message_of(given.role, parts, reasoning="".join(thoughts), tool_calls=tuple(calls))


def _blocks(message: Message) -> Iterator[Json]:
    if message.reasoning:
        yield {"type": "thinking", "thinking": message.reasoning, "signature": "unsigned"}
    if message.content:
        yield {"type": "text", "text": message.content}
    for call in message.tool_calls:
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": call.named_arguments}


def _in_steps(block: Json) -> tuple[Json, list[Json]]:
    """The fields that a block lacks as it starts, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    fields = [field for field in block if field != "type"]
    return dict.fromkeys(fields, ""), [{"type": f"{field}_delta", field: block[field]} for field in fields]


def _event(name: str, **fields: Any) -> str:
    return event({"type": name, **fields}, named=True)
