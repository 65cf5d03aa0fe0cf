"""OpenAI's Responses."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from hs_jax.acting.chat.syntax.reading import read_arguments
from hs_jax.acting.proxy.chat_completions import openai_error
from hs_jax.acting.proxy.wire import Json, Parts, RefusalError, event, unsupported
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall, join_parts, message_of, tool_spec, without_images

T = TypeVar("T")

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Item(pydantic.BaseModel):
    type: str | None = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Parts = ()
    summary: Parts = ()
    call_id: str = ""
    namespace: str | None = None
    name: str = ""
    arguments: Any = None
    input: str = ""
    output: Parts = ()

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set - {"type"} == {"id"}  # Its type is optional.


class _Tool(pydantic.BaseModel):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    tools: list["_Tool"] = []


class _Request(pydantic.BaseModel):
    model: str = "policy"
    instructions: str | None = None
    input: str | list[_Item] = []
    previous_response_id: str | None = None
    conversation: str | _Item | None = None  # An id, or an object that has it.
    prompt: Annotated[None, unsupported("send its text as instructions")] = None
    tools: list[_Tool] | None = None
    stream: bool | None = None
    store: bool | None = None


class _NewConversation(pydantic.BaseModel):
    items: list[_Item] | None = None


@dataclass
class Stored:
    """What an episode's requests can refer to by id."""

    responses: dict[str, list[Message]] = field(default_factory=dict)
    conversations: dict[str, list[Message]] = field(default_factory=dict)
    items: dict[str, _Item] = field(default_factory=dict)

    def open_conversation(self, body: object) -> Json:
        name = f"conv_{secrets.token_hex(12)}"
        self.conversations[name] = self.read(_NewConversation.model_validate(body).items or [])
        return {"id": name, "object": "conversation", "created_at": int(time.time()), "metadata": {}}

    def read(self, items: Sequence[_Item]) -> list[Message]:
        named = [item.id for item in items if item.is_reference]
        if len(set(named)) < len(named):  # A small request could otherwise stand for a huge one.
            raise RefusalError(400, "Duplicate item found. Refer to each item only once.")
        return list(_messages([_find(self.items, "Item", item.id) if item.is_reference else item for item in items]))


class Responses:
    def __init__(self, body: object, stored: Stored) -> None:
        request = _Request.model_validate(body)
        previous, named = request.previous_response_id, request.conversation
        if previous and named:
            raise RefusalError(400, "previous_response_id and conversation cannot be used together.")
        name = named.id if isinstance(named, _Item) else named
        self._conversation = _find(stored.conversations, "Conversation", name) if named else []
        earlier = _find(stored.responses, "Previous response", previous) if previous else self._conversation
        self._added = stored.read([_Item(content=[request.input])] if isinstance(request.input, str) else request.input)
        self._history = [*earlier, *self._added]
        self._stored = Stored() if request.store is False else stored
        self._offered = {_flat_name(space, tool.name): (space, tool) for space, tool in _flatten(request.tools or [])}
        self.messages = [Message("system", request.instructions or ""), *self._history]
        self.tools = [
            tool_spec(name, tool.description, _FREE_TEXT if tool.type == "custom" else tool.parameters)
            for name, (_, tool) in self._offered.items()
        ]
        self.streams = bool(request.stream)
        self._id = secrets.token_hex(12)
        self._pending: Json = {
            **{"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time()), "model": request.model},
            **{"status": "in_progress", "output": [], "parallel_tool_calls": True, "tool_choice": "auto", "tools": []},
        }
        self._sent = 0

    def answer(self, reply: Reply) -> Json:
        cut_off = reply.truncated and not reply.message.tool_calls
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.reply_tokens,
        }
        output = [
            {"id": f"item_{self._id}{index}", "status": "completed", **item}
            for index, item in enumerate(self._items(reply.message))
        ]
        self._conversation += [*self._added, reply.message]
        self._stored.responses[self._pending["id"]] = [*self._history, reply.message]
        self._stored.items |= {item["id"]: _Item.model_validate(item) for item in output}
        details = {"reason": "max_output_tokens"} if cut_off else None
        status = "incomplete" if cut_off else "completed"
        return self._pending | {"status": status, "incomplete_details": details, "output": output, "usage": usage}

    def keep_alive(self) -> str:
        return self._event("in_progress" if self._sent else "created", response=self._pending)

    def events(self, reply: Reply) -> Iterator[str]:
        response = self.answer(reply)
        yield self.keep_alive()
        for index, item in enumerate(response["output"]):
            at = {"output_index": index, "item_id": item["id"]}
            blank = {key: type(item[key])() for key in ("content", "arguments", "input") if key in item}
            yield self._event("output_item.added", output_index=index, item=item | blank | {"status": "in_progress"})
            if item["type"] == "message":
                (part,), at = item["content"], at | {"content_index": 0}
                yield self._event("content_part.added", part=part | {"text": ""}, **at)
                yield self._event("output_text.delta", delta=part["text"], logprobs=[], **at)
                yield self._event("output_text.done", text=part["text"], logprobs=[], **at)
                yield self._event("content_part.done", part=part, **at)
            elif item["type"] == "function_call":
                yield self._event("function_call_arguments.delta", delta=item["arguments"], **at)
                yield self._event("function_call_arguments.done", name=item["name"], arguments=item["arguments"], **at)
            elif item["type"] == "custom_tool_call":
                yield self._event("custom_tool_call_input.delta", delta=item["input"], **at)
                yield self._event("custom_tool_call_input.done", input=item["input"], **at)
            else:
                yield self._event("reasoning_text.delta", delta=reply.message.reasoning, content_index=0, **at)
                yield self._event("reasoning_text.done", text=reply.message.reasoning, content_index=0, **at)
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def error_event(self, refusal: RefusalError) -> str:
        error = openai_error(refusal)["error"]
        failed = {"status": "failed", "error": {"code": error["code"] or error["type"], "message": error["message"]}}
        return self._event("failed", response=self._pending | failed)

    def _items(self, message: Message) -> Iterator[Json]:
        if message.reasoning:
            content = [{"type": "reasoning_text", "text": message.reasoning}]
            yield {"type": "reasoning", "summary": [], "content": content}
        if message.content or not message.tool_calls:
            part = {"type": "output_text", "text": message.content, "annotations": []}
            yield {"type": "message", "role": "assistant", "content": [part]}
        for call in message.tool_calls:
            space, tool = self._offered.get(call.name) or (None, _Tool(type="function", name=call.name))
            item = {"call_id": call.id, "name": tool.name} | ({"namespace": space} if space else {})
            if tool.type == "custom":
                yield item | {"type": "custom_tool_call", "input": str(call.named_arguments.get("input", ""))}
            else:
                yield item | {"type": "function_call", "arguments": json.dumps(call.arguments)}

    def _event(self, name: str, /, **fields: Any) -> str:
        self._sent += 1
        return event({"type": f"response.{name}", "sequence_number": self._sent - 1, **fields}, named=True)


def _find(stored: Mapping[str, T], kind: str, name: str | None) -> T:
    if name is None or name not in stored:
        raise RefusalError(400, f"{kind} with id '{name}' not found.")
    return stored[name]


def _flatten(tools: Sequence[_Tool], namespace: str | None = None) -> Iterator[tuple[str | None, _Tool]]:
    """Tools that the vendor would run itself, such as web search, are left out."""
    for tool in tools:
        if tool.type == "namespace":
            yield from _flatten(tool.tools, tool.name)
        elif tool.type in ("function", "custom"):
            yield namespace, tool


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _messages(items: Sequence[_Item]) -> Iterator[Message]:
    """A reply comes back as several items in a row."""
    for is_reply, run in itertools.groupby(map(_message, items), lambda message: message.role == "assistant"):
        parts = list(run)
        if is_reply:
            content, reasoning = ("".join(getattr(part, key) for part in parts) for key in ("content", "reasoning"))
            yield Message("assistant", content, reasoning, tuple(call for part in parts for call in part.tool_calls))
        else:
            yield from parts


def _message(item: _Item) -> Message:
    match item.type:
        case "message" | None:
            message = message_of("system" if item.role == "developer" else item.role, item.content)
            return without_images(message) if item.role == "assistant" else message
        case "reasoning":
            return Message("assistant", "", join_parts(item.content)[0] or join_parts(item.summary)[0])
        case "function_call" | "custom_tool_call":
            arguments = read_arguments(item.arguments) if item.type == "function_call" else {"input": item.input}
            call = ToolCall(item.call_id, _flat_name(item.namespace, item.name), arguments)
            return Message("assistant", "", tool_calls=(call,))
        case "function_call_output" | "custom_tool_call_output":
            return message_of("tool", item.output, tool_call_id=item.call_id)
    raise RefusalError(400, f"Input items of type {item.type} are not supported.")
