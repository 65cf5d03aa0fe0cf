"""What the wire formats have in common."""

import contextlib
import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Protocol

import pydantic

from hs_jax.core.errors import UserError
from hs_jax.core.files.text import parse_json
from hs_jax.core.trajectory.images import Image, from_base64
from hs_jax.core.trajectory.messages import NOT_TEXT, Message, Reply, ToolSpec, without_images

Json = dict[str, Any]
MAX_VALUES, MAX_NESTING = 200_000, 100


class RefusalError(Exception):
    """A request that gets no reply. Each API says so in its own shape."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class OverflowRefusalError(RefusalError):
    """Agents know it by their vendor's wording, and compact."""

    def __init__(self, tokens: int, limit: int, hedge: str = "") -> None:
        """`hedge` goes before a count that is not exact."""
        self.tokens, self.limit = f"{hedge} {tokens}".strip(), min(limit, tokens)
        super().__init__(400, f"The prompt has {self.tokens} tokens, and must have fewer than {self.limit}.")


class Exchange(Protocol):
    """One request, read from its body, and the ways to answer it."""

    messages: list[Message]
    tools: list[ToolSpec]
    streams: bool

    def answer(self, reply: Reply) -> Json: ...

    def keep_alive(self) -> str: ...

    def events(self, reply: Reply) -> Iterable[str]: ...

    def error_event(self, refusal: RefusalError) -> str: ...


def read_body(data: bytes) -> Any:
    """Refuses what could not be stored and read again, and what would stall every episode while it is validated."""
    try:
        body = parse_json(data.decode("utf-8-sig", errors="replace"))
    except ValueError as error:
        raise RefusalError(400, f"The body is not valid JSON: {error}") from error
    level, values = [body], 0
    for _ in range(MAX_NESTING + 1):
        if (values := values + len(level)) > MAX_VALUES:
            raise RefusalError(413, f"The body holds more than {MAX_VALUES} JSON values.")
        if not all(math.isfinite(value) for value in level if isinstance(value, float)):
            raise RefusalError(400, "The body holds NaN or an infinite number.")
        if not (level := [inner for outer in level for inner in _inside(outer)]):
            return body
    raise RefusalError(400, f"The body is nested deeper than {MAX_NESTING} levels.")


def _inside(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def event(data: Json, *, named: bool = False) -> str:
    """A server-sent event."""
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data)}\n\n"


def read_part(part: Any) -> str | Image:
    """Of any of the APIs. An image must be in the request: a URL is never fetched, since a policy could choose it."""
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
        case (
            {"image_url": str(data) | {"url": str(data)}}
            | {"type": "image", "source": {"data": str(data)}}
            | {"inlineData": {"data": str(data)}}
            | {"inline_data": {"data": str(data)}}
        ):
            with contextlib.suppress(UserError):
                return from_base64(data)
    return NOT_TEXT


def _read_parts(content: Any) -> list[str | Image]:
    if not isinstance(content, list | str | None):
        raise ValueError("it must be a string or a list of parts")
    return list(map(read_part, content)) if isinstance(content, list) else [content or ""]


Parts = Annotated[Sequence[str | Image], pydantic.PlainValidator(_read_parts)]


def unsupported(advice: str) -> Any:
    """For a field that changes what the model is asked, and so must not be ignored."""

    def refuse(value: Any) -> None:
        if value:
            raise ValueError(f"this field is not supported: {advice}")

    return pydantic.BeforeValidator(refuse)


def tidy(messages: Sequence[Message]) -> list[Message]:
    """As templates need them: one system message, first, and results in the order of their calls."""
    system = list(itertools.takewhile(lambda message: message.role == "system", messages))
    if not messages[len(system) :]:
        raise RefusalError(400, "The request has no message to answer.")
    text = "\n\n".join(filter(None, (without_images(message).content for message in system)))
    tidied = [Message("system", text)] if text else []
    for are_results, run in itertools.groupby(messages[len(system) :], lambda message: message.role == "tool"):
        if are_results and tidied and len(tidied[-1].tool_calls) > 1:
            order = {call.id: index for index, call in enumerate(tidied[-1].tool_calls)}
            tidied += sorted(run, key=lambda result: order.get(result.tool_call_id, len(order)))
        else:
            tidied += (dataclasses.replace(one, role="user") if one.role == "system" else one for one in run)
    return tidied
