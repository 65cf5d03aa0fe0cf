"""A model behind an OpenAI-compatible Chat Completions endpoint."""

import asyncio
import contextlib
import dataclasses
import email.utils
import os
import random
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
import pydantic
from yarl import URL

from hs_jax.acting.chat.openai_format import WireMessage, message_to_wire, tool_to_wire
from hs_jax.core.errors import ContextOverflowError, EngineError, UserError
from hs_jax.core.files.text import parse_json
from hs_jax.core.protocols import ReplyRequest
from hs_jax.core.settings import EndpointSettings
from hs_jax.core.trajectory.messages import Reply

MAX_WAIT_SECONDS = 600
_FIRST_WAIT_SECONDS = 0.5
_TRANSIENT = (408, 409, 429)  # And all of 5xx.
_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|maximum (model |context )?length|prompt is too long|`inputs` (tokens|must have)",
    re.I,
)


class _Choice(pydantic.BaseModel):
    message: WireMessage
    finish_reason: str | None = None
    error: Any = None


class _Usage(pydantic.BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(pydantic.BaseModel):
    choices: list[_Choice] = pydantic.Field(min_length=1)
    usage: _Usage | None = None


class OpenAIEndpoint:
    """Holds no connection between requests, so any event loop can use it."""

    def __init__(self, settings: EndpointSettings, flag: str = "--endpoint") -> None:
        self._settings = settings
        self._url = _completions_url(settings.url, flag)
        self._key = os.environ.get(settings.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"${settings.key_variable} holds a line break or another character that no key has.")
        self._length_field = "max_tokens"
        self._not_before = 0.0  # What the last Retry-After asked for holds for every request.

    async def reply(self, request: ReplyRequest, images: Sequence[str] = ()) -> Reply:
        """`images` are data URLs, and go with the first user message."""
        body: dict[str, Any] = {
            "model": self._settings.model,
            "messages": [message_to_wire(message) for message in request.messages],
            "temperature": request.temperature,
            "top_p": 1,
        }
        if images:
            first = next(message for message in body["messages"] if message["role"] == "user")
            parts = [{"type": "image_url", "image_url": {"url": url}} for url in images]
            first["content"] = [{"type": "text", "text": first["content"]}, *parts]
        if request.tools:
            body["tools"] = [tool_to_wire(tool) for tool in request.tools]
        field = self._length_field
        status, text = await self._post(body | {field: request.max_new_tokens})
        if status == 400 and field == "max_tokens" and "max_completion_tokens" in text and not _OVERFLOW.search(text):
            self._length_field = "max_completion_tokens"  # OpenAI's reasoning models know only this name.
            return await self.reply(request, images)
        if status != 200:
            too_long = status == 413 or (status in (400, 422) and _OVERFLOW.search(text))
            error = ContextOverflowError if too_long else EngineError
            raise error(f"The endpoint answered with status {status}: {self._excerpt(text)}")
        try:
            completion = _Completion.model_validate(parse_json(text))
        except ValueError as error:
            raise EngineError(f"The endpoint's answer is no chat completion: {self._excerpt(text)}") from error
        choice, usage = completion.choices[0], completion.usage or _Usage()
        if choice.error or choice.finish_reason in ("error", "abort"):
            raise EngineError(f"The endpoint gave up on the reply: {self._excerpt(text)}")
        reply = choice.message.reply(choice.finish_reason == "length", bool(request.tools))
        return dataclasses.replace(
            reply, prompt_tokens=usage.prompt_tokens or 0, reply_tokens=usage.completion_tokens or 0
        )

    async def _post(self, body: Mapping[str, Any]) -> tuple[int, str]:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        timeout = aiohttp.ClientTimeout(total=self._settings.seconds)
        problem, wait = "", 0.0
        for attempt in range(self._settings.retries + 1):
            if (asked := self._not_before - time.monotonic()) > MAX_WAIT_SECONDS:
                raise EngineError(f"The endpoint asks for a wait of {asked:.0f} seconds. {problem}".strip())
            await asyncio.sleep(max(wait, asked))
            wait = min(_FIRST_WAIT_SECONDS * 2**attempt, 30) * random.uniform(1, 1.5)
            try:
                async with (
                    aiohttp.ClientSession(timeout=timeout, headers=headers) as session,
                    session.post(self._url, json=body, allow_redirects=False) as response,
                ):
                    text = await response.text(errors="replace")
            except (aiohttp.ClientError, TimeoutError) as error:
                problem = f"{type(error).__name__}: {self._excerpt(str(error))}"
                continue
            if response.status < 500 and response.status not in _TRANSIENT:
                return response.status, text
            problem = f"status {response.status}: {self._excerpt(text)}"
            asked = retry_after(response.headers.get("Retry-After", ""))
            self._not_before = max(self._not_before, time.monotonic() + asked)
        raise EngineError(f"The endpoint failed {self._settings.retries + 1} times, the last with {problem}")

    def _excerpt(self, text: str) -> str:
        """Errors are stored, and some servers repeat the key in them."""
        return (text.replace(self._key, "[key]") if self._key else text).strip()[:500]


def retry_after(header: str) -> float:
    """The seconds that a Retry-After header asks for, as a number or a date. 0 if it says neither."""
    with contextlib.suppress(ValueError):
        return float(header)
    with contextlib.suppress(ValueError, OverflowError):
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0


def _completions_url(base: str, flag: str) -> URL:
    try:
        url = URL(base)
    except ValueError:
        url = URL()
    if url.user or url.password or re.search("key|token|secret", " ".join(url.query), re.I):
        raise UserError(f"{flag} holds a credential, which would be stored. Pass the key in the environment.")
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError(f"{flag}={base} is not a URL like http://127.0.0.1:8000/v1.")
    path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return url.with_path(f"{path}/chat/completions", keep_query=True)
