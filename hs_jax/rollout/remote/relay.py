"""The driver's engine, as workers reach it. An endpoint's key and a server's token stay with the driver."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pydantic
from aiohttp import web

from hs_jax.errors import ContextOverflowError, EngineError
from hs_jax.protocols import ReplyRequest, TextEngine
from hs_jax.sglang.client import RefusedError, ServerError, SglangClient
from hs_jax.sglang.gateway import serve_engine, serve_routes
from hs_jax.trajectory.messages import Reply

_REQUEST, _REPLY = pydantic.TypeAdapter(ReplyRequest), pydantic.TypeAdapter(Reply)


@dataclass(frozen=True)
class Relay(SglangClient):
    """An `Engine` or a `TextEngine`, whichever stands behind it."""

    async def reply(self, request: ReplyRequest) -> Reply:
        try:
            return _REPLY.validate_python(await self.call("/reply", dataclasses.asdict(request)))
        except ServerError as error:
            too_long = isinstance(error, RefusedError) and error.status == 413
            raise (ContextOverflowError if too_long else EngineError)(str(error)) from error


@contextlib.contextmanager
def open_relay(engine: Any, host: str) -> Iterator[Relay]:
    token = secrets.token_urlsafe(32)
    serve = serve_engine if hasattr(engine, "generate") else _serve_text
    with serve(engine, host, 0, token) as url:
        yield Relay(url, token)


def _serve_text(engine: TextEngine, host: str, port: int, token: str) -> contextlib.AbstractContextManager[str]:
    async def reply(http: web.Request) -> web.Response:
        try:
            answer = await engine.reply(_REQUEST.validate_python(await http.json()))
        except Exception as error:
            return web.Response(status=413 if isinstance(error, ContextOverflowError) else 400, text=ascii(str(error)))
        return web.json_response(dataclasses.asdict(answer))

    async def health(http: web.Request) -> web.Response:
        return web.Response()

    return serve_routes([web.post("/reply", reply), web.get("/health", health)], host, port, token)
