"""Reads what a Chat Completions server answers. Servers word the same event in many ways, and under any status.

What the model caused must not pass for a failure of the server, which has no score.
"""

import contextlib
import dataclasses
import re
from typing import Any, NamedTuple

import pydantic

from hs_jax.acting.chat.openai_format import WireMessage
from hs_jax.core.files.text import parse_json
from hs_jax.core.trajectory.messages import Message, Reply


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# The words of errors.
_TOO_LONG = _any_of(
    r"context[ _](length|window|size|limit)",
    r"max(imum)?[ _](\w+[ _]){0,2}len(gth)?\b",
    r"(prompt|input|request|messages?|string|array)[ _](is |are |was )?too[ _](long|large)",
    r"(token count|input tokens|prompt tokens)\b.{0,40} exceed",
    r"^(?!.*(rate.?limit|throttl|quota|per (min|hour|day)|wait)).*(token limit|too many (\w+ )?tokens)",
    r"too many images|at most \d+ image",
    r"reduce the length|range of input length|`inputs` (tokens|must have)|max_tokens must be at least 1",
)
# Under a status that does not blame the request, a limit may be named as a cause of something else.
_PLAINLY_TOO_LONG = _any_of(
    r"maximum context length is|context_length_exceeded",
    r"(prompt|input|request)\b.{0,40}(too long|(exceeds?|longer than) .{0,40}(length|context|tokens))",
)
_FILTERED = _any_of(
    r"content[ _](filter(ed|ing)?|(management )?policy(_violation)?|exists risk)\b",
    r"(input|prompt|content|output) (was|is|has been) flagged|data_?inspection_?failed|prohibited_content",
)
_BROKEN_CALL = _any_of(r"(tool_use|output_parse)_failed|(error parsing|failed to parse) tool call")

# Finish reasons. Any other is an ordinary end.
_CUT_OFF = _any_of(r"length|max_tokens|context_window|repetition")
_WITHHELD = _any_of(r"content_filter|refusal|safety|sensitive|recitation|prohibited|blocklist|spii|guardrail")
_MALFORMED = _any_of(r"malformed_function_call|unexpected_tool_call")
_GAVE_UP = _any_of(r"error|abort|cancel|insufficient_system_resource")

_STANDARD = {"role", "content", "tool_calls", "function_call", "refusal", "annotations", "audio"}
_STANDARD_IN_CALLS = {"id", "type", "index", "function", "name", "arguments"}
_NOTHING = Message("assistant", "")
_REFUSAL = Reply(_NOTHING, truncated=True, refused=True)


class Failure(NamedTuple):
    """An answer without a reply. `status` is the one that the server meant, which it may have put into the body."""

    status: int
    summary: str
    too_long: bool = False

    @property
    def may_pass(self) -> bool:
        return not self.too_long and (self.status >= 500 or self.status in (200, 408, 409, 429))


class _Choice(pydantic.BaseModel):
    message: dict[str, Any] | None = None
    finish_reason: str | None = None
    native_finish_reason: str | None = None  # OpenRouter's `finish_reason` is only "error" for a malformed call.
    error: Any = None


class _Usage(pydantic.BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(pydantic.BaseModel):
    choices: list[_Choice] = pydantic.Field(min_length=1)
    usage: _Usage | None = None
    error: Any = None


def read_answer(status: int, text: str, has_tools: bool, starts_in_thought: bool = False) -> Reply | Failure:
    body: Any = text
    with contextlib.suppress(ValueError):
        body = parse_json(text)
    error = body.get("error") or body if isinstance(body, dict) else body
    if status != 200:
        return _read_error(error, status, f"status {status}")
    try:
        return _read_completion(_Completion.model_validate(body), has_tools, starts_in_thought)
    except pydantic.ValidationError:
        if error is body and re.search(r'"choices":\s*\[\s*\{', text):
            error = None  # The model's own words are never searched.
        return _read_error(error, _status_in(error), "no chat completion")


def _read_completion(completion: _Completion, has_tools: bool, starts_in_thought: bool) -> Reply | Failure:
    choice, usage = completion.choices[0], completion.usage or _Usage()
    given, error = choice.message or {}, choice.error or completion.error
    finish = f"{choice.finish_reason or ''} {choice.native_finish_reason or ''}".strip()
    reply = _wire_message(given).reply(bool(_CUT_OFF.search(finish)), has_tools, starts_in_thought)
    if given.get("refusal") or _WITHHELD.search(finish):
        said = Message("assistant", reply.message.content or str(given.get("refusal") or ""))
        reply = dataclasses.replace(_REFUSAL, message=said)
    elif _MALFORMED.search(finish):
        reply = dataclasses.replace(reply, unparsed_calls=reply.unparsed_calls or 1)
    elif error or _GAVE_UP.search(finish) or not (finish or reply.message != _NOTHING):
        return _read_error(error, _status_in(error), "a reply that it gave up on")
    message = dataclasses.replace(reply.message, server_fields=_server_fields(given))
    counts = usage.prompt_tokens or 0, usage.completion_tokens or 0
    return dataclasses.replace(reply, message=message, prompt_tokens=counts[0], reply_tokens=counts[1])


def _read_error(error: Any, status: int, summary: str) -> Reply | Failure:
    words = str(error)
    if _BROKEN_CALL.search(words):
        attempt = error.get("failed_generation") if isinstance(error, dict) else None
        return Reply(Message("assistant", str(attempt or "")), unparsed_calls=1)
    if status == 429:  # No wait helps a request that is larger than a whole minute's allowance.
        return Failure(status, summary, too_long="request too large" in words.lower())
    if isinstance(error, dict) and status in (200, 400, 403, 422, 451) and _FILTERED.search(words):  # No proxy's page.
        return _REFUSAL
    wording = _TOO_LONG if status in (400, 422) else _PLAINLY_TOO_LONG if status in (200, 500, 502) else None
    return Failure(status, summary, too_long=status == 413 or bool(wording and wording.search(words)))


def _status_in(error: Any) -> int:
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return int(code) if re.fullmatch(r"[45]\d\d", code) else 200


def _wire_message(given: dict[str, Any]) -> WireMessage:
    fields = {key: value for key, value in given.items() if value} | {"role": "assistant"}
    if isinstance(parts := fields.get("content"), list):  # Mistral's reasoning is one of the parts.
        thoughts = [part for part in parts if isinstance(part, dict) and "thinking" in part]
        fields["content"] = [part for part in parts if part not in thoughts]
        fields |= {"reasoning": thoughts[0]["thinking"]} if thoughts else {}
    for call in calls if isinstance(calls := fields.get("tool_calls"), list) else ():
        if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
            function["name"] = function.get("name") or ""  # The model left it out, and is told so by the harness.
    return WireMessage.model_validate(fields)


def _server_fields(given: dict[str, Any]) -> dict[str, Any] | None:
    """What the server added to OpenAI's format. Under `tool_calls` is what it added to each call."""

    def added(fields: dict[str, Any], standard: set[str]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if key not in standard and value is not None}

    of_calls = [added(call, _STANDARD_IN_CALLS) for call in given.get("tool_calls") or []]
    return added(given, _STANDARD) | ({"tool_calls": of_calls} if any(of_calls) else {}) or None
