"""Writes requests as one Chat Completions server wants them, which its refusals teach."""

import dataclasses
import itertools
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hs_jax.acting.chat.openai_format import message_to_wire, tool_to_wire
from hs_jax.core.protocols import ReplyRequest
from hs_jax.core.trajectory.images import Image
from hs_jax.core.trajectory.messages import Message, as_seen, message_of, parts_of

_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens")
_ONLY_TEXT = re.compile(
    r"multi.?modal|\bvision|image_url|image input|support\w* images?|must be a string", re.IGNORECASE
)
_RESULTS_IMAGES = "The images of the results above:"


@dataclass(frozen=True)
class ServerDialect:
    model: str
    users_fields: Mapping[str, Any]  # They have the last word. None takes a field out.
    length_field: str = "max_tokens"
    takes_temperature: bool = True
    needs_reasoning: bool = False
    unwanted: frozenset[str] = frozenset()  # Of the fields that it added to its replies.
    sees: bool = True

    def body(self, request: ReplyRequest, images: Sequence[str]) -> dict[str, Any]:
        offered = {tool.name for tool in request.tools}
        seen = _with_images_from_the_user([as_seen(message, self.sees) for message in request.messages])
        messages = [self._message(message, offered) for message in seen]
        if images:
            first = next(message for message in messages if message["role"] == "user")
            parts = [{"type": "image_url", "image_url": {"url": url}} for url in images]
            first["content"] = [{"type": "text", "text": first["content"]}, *parts]
        body = {
            "model": self.model,
            "messages": messages,
            "tools": [tool_to_wire(tool) for tool in request.tools] or None,
            "temperature": request.temperature if self.takes_temperature or request.temperature != 1 else None,
            self.length_field: None if any(map(self.users_fields.get, _LENGTH_FIELDS)) else request.max_new_tokens,
        }
        return {key: value for key, value in {**body, **self.users_fields}.items() if value is not None}

    def corrected(self, request: ReplyRequest, refusal: str) -> "ServerDialect":
        """By the fields that a refusal names."""
        named = set(re.findall(r"\w+", refusal))
        if self.sees and any(message.images for message in request.messages) and _ONLY_TEXT.search(refusal):
            return dataclasses.replace(self, sees=False)
        if "max_completion_tokens" in named and self.length_field == "max_tokens":  # OpenAI's reasoning models.
            return dataclasses.replace(self, length_field="max_completion_tokens")
        if "temperature" in named and self.takes_temperature:  # 1 is the API's default, so it can go unsaid.
            return dataclasses.replace(self, takes_temperature=False)
        if "reasoning_content" in named and re.search("passed back|missing|required", refusal, re.IGNORECASE):
            return dataclasses.replace(self, needs_reasoning=True)
        return dataclasses.replace(self, unwanted=self.unwanted | (named & _added_fields(request)))

    def plain(self, request: ReplyRequest) -> "ServerDialect":
        """With nothing but OpenAI's own fields in the messages."""
        return dataclasses.replace(self, unwanted=self.unwanted | _added_fields(request))

    def _message(self, message: Message, offered: Container[str]) -> dict[str, Any]:
        """Servers refuse an empty reply and an odd name for a tool, although their own model wrote them."""
        wire = message_to_wire(message)
        if message.images:
            wire["content"] = list(map(_part, parts_of(message)))
        if message.role != "assistant":
            return wire
        if not (message.content.strip() or message.tool_calls):
            wire["content"] = "(nothing)"
        if self.needs_reasoning:  # Also in replies that it did not write, or wrote without a thought.
            wire["reasoning_content"] = message.reasoning
        added = dict(message.server_fields or {})
        of_calls = iter(added.pop("tool_calls", ()))
        for call in wire.get("tool_calls", ()):
            call.update(self._wanted(next(of_calls, {})))
            if (name := call["function"]["name"]) not in offered:
                call["function"]["name"] = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "_"
        return wire | self._wanted(added)

    def _wanted(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if key not in self.unwanted}


def _with_images_from_the_user(messages: Sequence[Message]) -> Iterator[Message]:
    """Chat Completions has no place for an image in a tool's result."""
    for are_results, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        results = list(run)
        if are_results and (images := [image for result in results for image in result.images]):
            results = [dataclasses.replace(one, images=()) for one in results]
            results.append(message_of("user", [_RESULTS_IMAGES, *images]))
        yield from results


def _part(part: str | Image) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": part.url}}


def _added_fields(request: ReplyRequest) -> set[str]:
    added = [message.server_fields or {} for message in request.messages]
    return {key for fields in added for part in (fields, *fields.get("tool_calls", ())) for key in part} - {
        "tool_calls"
    }
