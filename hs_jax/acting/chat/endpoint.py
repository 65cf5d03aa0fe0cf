"""A model behind an OpenAI-compatible Chat Completions endpoint."""

import asyncio
import contextlib
import dataclasses
import email.utils
import json
import os
import random
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
from yarl import URL

from hs_jax.acting.chat.answers import Failure, read_answer
from hs_jax.acting.chat.parsing import END_OF_THOUGHT, THOUGHT
from hs_jax.acting.chat.server_dialect import ServerDialect
from hs_jax.core.errors import ContextOverflowError, EngineError, UserError
from hs_jax.core.protocols import ReplyRequest
from hs_jax.core.settings import EndpointSettings
from hs_jax.core.terminal import warn
from hs_jax.core.trajectory.messages import Reply

MAX_WAIT_SECONDS = 600
_FIRST_WAIT_SECONDS = 0.5


class OpenAIEndpoint:
    """Holds no connection between requests, so any event loop can use it."""

    def __init__(self, settings: EndpointSettings, flag: str = "--endpoint") -> None:
        self._settings = settings
        self._url = _completions_url(settings.url, flag)
        self._key = os.environ.get(settings.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"${settings.key_variable} holds a line break or another character that no key has.")
        self._dialect = ServerDialect(settings.model, json.loads(settings.body or "{}"))
        self._opens_thoughts = self._has_refused_images = False
        self._not_before = 0.0  # What the last Retry-After asked for holds for every request.

    async def greet(self, request: ReplyRequest) -> None:
        """A first request. A reply that closes a thought and never opened one shows that the server's prompts do."""
        reply, text = await self._negotiate(request, ())
        if reply.refused:  # Then every episode would be, and would score 0.
            raise EngineError(f"The endpoint refuses even a greeting: {self._excerpt(text)}")
        self._opens_thoughts = bool(reply.message.reasoning) and END_OF_THOUGHT in text and THOUGHT not in text

    async def reply(self, request: ReplyRequest, images: Sequence[str] = ()) -> Reply:
        """`images` are data URLs, and go with the first user message."""
        return (await self._negotiate(request, images))[0]

    async def _negotiate(self, request: ReplyRequest, images: Sequence[str]) -> tuple[Reply, str]:
        dialect, is_a_guess, tried, problems = self._dialect, False, [], list[str]()
        while (body := dialect.body(request, images)) not in tried:
            tried.append(body)
            answer, text = await self._post(body)
            if isinstance(answer, Reply):
                if not (dialect.sees or self._has_refused_images):
                    self._has_refused_images = True
                    warn(f"Where the endpoint takes no images, a line of text stands for each. {problems[0]}")
                if len(tried) > 1 and not is_a_guess:
                    self._dialect = dataclasses.replace(dialect, sees=True)  # It may have minded just one image.
                return answer, text
            problems.append(f"The endpoint answered with {answer.summary}: {self._excerpt(text)}")
            if answer.too_long:
                raise ContextOverflowError(problems[-1])
            if answer.status in (400, 422):
                dialect = dialect.corrected(request, text)
                if dialect.body(request, images) == body:  # Some do not say which field they mind.
                    dialect, is_a_guess = dialect.plain(request), True
        raise EngineError("\nThen: ".join(dict.fromkeys(problems)))

    async def _post(self, body: Mapping[str, Any]) -> tuple[Reply | Failure, str]:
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
            answer = read_answer(response.status, text, "tools" in body, self._opens_thoughts)
            if isinstance(answer, Reply) or not answer.may_pass:
                return answer, text
            problem = f"{answer.summary}: {self._excerpt(text)}"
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
