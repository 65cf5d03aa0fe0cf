"""One SGLang server, or one gateway, as an engine."""

import asyncio
import contextlib
import json
import socket
import uuid
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import pydantic
from yarl import URL

from hs_jax.acting.sglang.wire import Generated, Meta, is_loopback, request_body
from hs_jax.core.errors import ContextOverflowError, EngineError, UserError, describe_problems
from hs_jax.core.protocols import Sample, SampleRequest

TOKEN_VARIABLE = "HS_JAX_TOKEN"
RETRIES = 3
_FIRST_WAIT_SECONDS = 0.25
_CONNECT_SECONDS = 30.0
_ABORT_SECONDS = 2.0


class ServerError(Exception):
    """The server gave no usable answer. Another attempt, or another server, may."""


class AbortedError(ServerError):
    """The server dropped the request, as it does when it pauses."""


class RefusedError(ServerError):
    """The server understood, and said no."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class SglangClient:
    """Holds no connection between requests, so it pickles, and any event loop can use it."""

    url: str
    token: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        try:
            url = URL(self.url)
        except ValueError:
            url = URL()
        if url.user or url.password or url.query:
            raise UserError(f"A server's URL holds a credential or a query. Pass the token in ${TOKEN_VARIABLE}.")
        if url.scheme not in ("http", "https") or not url.host:
            raise UserError(f"{self.url} is not a URL like http://127.0.0.1:30000.")
        check_token(url.host, self.token)

    async def generate(self, request: SampleRequest) -> Sample:
        for attempt in range(RETRIES + 1):
            await asyncio.sleep(attempt and _FIRST_WAIT_SECONDS * 2**attempt)
            try:
                return (await self.sample(request))[0]
            except RefusedError as error:
                raise (ContextOverflowError if error.status == 413 else EngineError)(str(error)) from error
            except ServerError as error:
                problem = error
        raise EngineError(f"A request failed {RETRIES + 1} times. {problem}")

    async def sample(
        self, request: SampleRequest, banned: range = range(0), with_routes: bool = False
    ) -> tuple[Sample, Meta]:
        """One attempt. Also returns the weight version and the routes in the server's own words."""
        rid = uuid.uuid4().hex
        try:
            answer = await self.call("/generate", request_body(request, rid, banned, with_routes))
        except asyncio.CancelledError:
            with contextlib.suppress(ServerError):
                await self.call("/abort_request", {"rid": rid}, _ABORT_SECONDS)
            raise
        try:
            reply = Generated.model_validate(answer)
            if (finish := reply.meta_info.finish_reason).type == "abort":
                raise AbortedError(f"{self.url} aborted the request: {finish.message}")
            return reply.sample(request), reply.meta_info
        except ValueError as error:
            problem = describe_problems(error) if isinstance(error, pydantic.ValidationError) else error
            raise ServerError(f"{self.url} sent a faulty reply: {problem}.") from error

    async def call(self, path: str, body: Any = None, seconds: float | None = None) -> Any:
        """A POST, or without a body a GET. Returns the answer's JSON, or None if it has none."""
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS)
        method, url = "GET" if body is None else "POST", self.url.rstrip("/") + path
        try:
            async with (
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(socket_factory=_kept_alive)) as session,
                session.request(
                    method, url, json=body, headers=headers, timeout=timeout, allow_redirects=False
                ) as response,
            ):
                text = await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerError(f"{url} did not answer: {str(error) or type(error).__name__}.") from error
        if response.status != 200:
            told = (text.replace(self.token, "[token]") if self.token else text).strip()[:500]
            message = f"{url} answered with status {response.status}: {told}"
            busy = response.status >= 500 or response.status in (408, 429)
            raise ServerError(message) if busy else RefusedError(message, response.status)
        try:
            return json.loads(text)
        except ValueError:
            return None


def check_token(host: str, token: str) -> None:
    if not (token or is_loopback(host)):
        raise UserError(f"{host} is beyond loopback, so it needs a token. Set ${TOKEN_VARIABLE} to a shared secret.")
    if not (token.isascii() and token.isprintable()):
        raise UserError(f"${TOKEN_VARIABLE} holds a line break or another character that a header cannot.")


def _kept_alive(address: Any) -> socket.socket:
    """A reply can take many minutes, so only TCP can tell that the machine behind it is gone."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    idle = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE  # type: ignore[attr-defined]  # macOS's name.
    for option, value in {idle: 60, socket.TCP_KEEPINTVL: 15, socket.TCP_KEEPCNT: 8}.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection
