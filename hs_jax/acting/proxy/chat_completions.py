"""OpenAI's Chat Completions."""

import dataclasses
import json
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Literal

import pydantic

from hs_jax.acting.chat.openai_format import WireMessage, WireTools
from hs_jax.acting.proxy.wire import Json, OverflowRefusalError, Parts, RefusalError, event, unsupported
from hs_jax.core.trajectory.messages import Message, Reply, join_parts


class _Message(WireMessage):
    content: Parts = ()  # type: ignore[assignment]

    def message(self) -> Message:
        content, images = join_parts(self.content)
        return dataclasses.replace(super().message(), content=content, images=images)


class _Request(pydantic.BaseModel):
    model: str = "policy"
    messages: list[_Message]
    tools: WireTools = []
    stream: bool | None = None
    stream_options: dict[str, object] | None = None
    n: Literal[1] | None = None
    functions: Annotated[None, unsupported("declare them as tools")] = None


class ChatCompletions:
    def __init__(self, body: object) -> None:
        request = _Request.model_validate(body)
        self.messages = [message.message() for message in request.messages]
        self.tools = [tool.spec() for tool in request.tools]
        self.streams = bool(request.stream)
        self._usage_apart = (request.stream_options or {}).get("include_usage")
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": request.model}

    def answer(self, reply: Reply) -> Json:
        choice = {"index": 0, "message": _message(reply), "finish_reason": _finish_reason(reply), "logprobs": None}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def keep_alive(self) -> str:
        return self._chunk({})

    def events(self, reply: Reply) -> Iterator[str]:
        message = _message(reply)
        calls = message.pop("tool_calls", [])
        yield self._chunk(message)
        for index, call in enumerate(calls):
            yield self._chunk({"tool_calls": [{"index": index, **call}]})
        yield self._chunk({}, _finish_reason(reply))
        if self._usage_apart:
            yield event(self._head | {"object": "chat.completion.chunk", "choices": [], "usage": _usage(reply)})
        yield "data: [DONE]\n\n"

    def error_event(self, refusal: RefusalError) -> str:
        return event(openai_error(refusal))

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return event(self._head | {"object": "chat.completion.chunk", "choices": [choice]})


def openai_error(refusal: RefusalError) -> Json:
    message, code = str(refusal), "invalid_api_key" if refusal.status == 401 else None
    if isinstance(refusal, OverflowRefusalError):
        code = "context_length_exceeded"
        message = (
            f"This model's maximum context length is {refusal.limit} tokens. However, your messages resulted in "
            f"{refusal.tokens} tokens, which exceeds the context window."
        )
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _message(reply: Reply) -> Json:
    message = reply.message
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
        for call in message.tool_calls
    ]
    optional = {"reasoning_content": message.reasoning, "tool_calls": calls}
    content = message.content or (None if calls else "")
    return {"role": "assistant", "content": content} | {key: value for key, value in optional.items() if value}


def _finish_reason(reply: Reply) -> str:
    # A call that was read is whole, even in a reply that was cut off after it.
    return "tool_calls" if reply.message.tool_calls else "length" if reply.truncated else "stop"


def _usage(reply: Reply) -> Json:
    total = reply.prompt_tokens + reply.reply_tokens
    return {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.reply_tokens, "total_tokens": total}
