"""Google's Gemini API."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic.alias_generators import to_camel

from hs_jax.acting.proxy import wire
from hs_jax.acting.proxy.wire import Json, OverflowRefusalError, RefusalError, event
from hs_jax.core.trajectory.images import Image
from hs_jax.core.trajectory.messages import NOT_TEXT, Message, Reply, ToolCall, message_of, tool_spec

_ERRORS = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 404: "NOT_FOUND", 413: "INVALID_ARGUMENT"}


class _Model(pydantic.BaseModel, alias_generator=to_camel, populate_by_name=True):
    """The API takes both spellings of a field."""


class _Function(_Model):
    """A call, a result or a declaration."""

    id: str | None = None
    name: str
    args: Any = None
    response: Any = None
    parts: wire.Parts = ()  # A result's images.
    description: str | None = None
    parameters: Json | None = None
    parameters_json_schema: Json | None = None


class _Part(_Model):
    text: str = NOT_TEXT
    inline_data: Any = None
    thought: bool | None = None
    function_call: _Function | None = None
    function_response: _Function | None = None

    def read(self) -> str | Image:
        return wire.read_part({"inline_data": self.inline_data} if self.inline_data else self.text)


class _Content(_Model):
    role: str | None = None
    parts: list[_Part] = []


class _Tool(_Model):
    function_declarations: list[_Function] = []


class _Sampling(_Model):
    candidate_count: Literal[0, 1] | None = None


class _Request(_Model):
    system_instruction: _Content | None = None
    contents: list[_Content]
    tools: list[_Tool] | None = None
    generation_config: _Sampling | None = None
    cached_content: Annotated[None, wire.unsupported("send the contents themselves")] = None


class Gemini:
    def __init__(self, body: object, streams: bool = False) -> None:
        wrapped = body.get("generateContentRequest") if isinstance(body, dict) else None  # As countTokens allows.
        request = _Request.model_validate(wrapped or body)
        system = request.system_instruction.parts if request.system_instruction else []
        self.messages = [*(Message("system", part.text) for part in system), *_messages(request.contents)]
        self.tools = [
            tool_spec(tool.name, tool.description, tool.parameters_json_schema or _json_schema(tool.parameters))
            for group in request.tools or []
            for tool in group.function_declarations
        ]
        self.streams = streams

    def answer(self, reply: Reply) -> Json:
        message = reply.message
        parts: list[Json] = [{"text": message.reasoning, "thought": True}] if message.reasoning else []
        parts += [{"text": message.content}] if message.content or not message.tool_calls else []
        parts += [
            {"functionCall": {"id": call.id, "name": call.name, "args": call.named_arguments}}
            for call in message.tool_calls
        ]
        finish_reason = "MAX_TOKENS" if reply.truncated and not message.tool_calls else "STOP"
        return {
            "candidates": [{"index": 0, "content": {"role": "model", "parts": parts}, "finishReason": finish_reason}],
            "usageMetadata": {
                "promptTokenCount": reply.prompt_tokens,
                "candidatesTokenCount": reply.reply_tokens,
                "totalTokenCount": reply.prompt_tokens + reply.reply_tokens,
            },
        }

    def keep_alive(self) -> str:
        return "\n"  # An empty chunk would make the official client forget the turn.

    def events(self, reply: Reply) -> Iterator[str]:
        yield event(self.answer(reply))

    def error_event(self, refusal: RefusalError) -> str:
        return event(gemini_error(refusal))


def gemini_error(refusal: RefusalError) -> Json:
    message = str(refusal)
    if isinstance(refusal, OverflowRefusalError):
        message = (
            f"The input token count ({refusal.tokens}) exceeds the maximum number of tokens allowed "
            f"({refusal.limit - 1})."
        )
    return {"error": {"code": refusal.status, "message": message, "status": _ERRORS.get(refusal.status, "INTERNAL")}}


def _messages(contents: Sequence[_Content]) -> Iterator[Message]:
    for is_reply, run in itertools.groupby(contents, lambda content: content.role in ("model", "assistant")):
        if is_reply:  # A client keeps each chunk of a stream as a content of its own.
            yield _reply([part for content in run for part in content.parts])
            continue
        for content in run:
            for result in filter(None, (part.function_response for part in content.parts)):
                parts = [_result_text(result.response), *filter(None, result.parts)]
                yield message_of("tool", parts, tool_call_id=result.id or "")
            if parts := [part.read() for part in content.parts if not part.function_response]:
                yield message_of("user", parts)


def _reply(parts: Sequence[_Part]) -> Message:
    calls = filter(None, (part.function_call for part in parts))
    return Message(
        "assistant",
        content="".join(part.text for part in parts if not (part.thought or part.function_call)),
        reasoning="".join(part.text for part in parts if part.thought and not part.function_call),
        tool_calls=tuple(ToolCall(call.id or "", call.name, call.args or {}) for call in calls),
    )


def _result_text(response: Any) -> str:
    """A result has to be an object, so plain text comes wrapped."""
    match response:
        case {"output": str(text)} | {"result": str(text)} if len(response) == 1:
            return text
    return json.dumps(response, ensure_ascii=False)


def _json_schema(schema: Any) -> Any:
    """Google's own dialect writes types in capitals."""
    if isinstance(schema, list):
        return list(map(_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    return {k: v.lower() if k == "type" and isinstance(v, str) else _json_schema(v) for k, v in schema.items()}
