"""The driver's engine and judge, as workers reach them. Keys and tokens stay with the driver."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pydantic
from aiohttp import web

from hs_jax.acting.sglang.client import RefusedError, ServerError, SglangClient
from hs_jax.acting.sglang.gateway import serve_engine, serve_routes
from hs_jax.acting.tasks.judge import Judge, Question, Verdict
from hs_jax.core.errors import ContextOverflowError, EngineError, JudgeError, JudgeRefusalError
from hs_jax.core.protocols import ReplyRequest, TextEngine
from hs_jax.core.trajectory.messages import Reply

_REQUEST, _REPLY = pydantic.TypeAdapter(ReplyRequest), pydantic.TypeAdapter(Reply)
_MAX_QUESTION_BYTES = 1 << 30  # Evidence is cut only once it is here.


@dataclass(frozen=True)
class Relay(SglangClient):
    """An `Engine` or a `TextEngine`, whichever stands behind it."""

    async def reply(self, request: ReplyRequest) -> Reply:
        try:
            return _REPLY.validate_python(await self.call("/reply", dataclasses.asdict(request)))
        except ServerError as error:
            too_long = isinstance(error, RefusedError) and error.status == 413
            raise (ContextOverflowError if too_long else EngineError)(str(error)) from error


@dataclass(frozen=True)
class RelayedJudge(SglangClient):
    """The cache and the concurrency limit are the driver's too, so all nodes share them."""

    async def ask(self, question: Question) -> Verdict:
        try:
            return await self.call("/ask", dataclasses.asdict(question))
        except ServerError as error:
            refused = isinstance(error, RefusedError) and error.status == 422
            raise (JudgeRefusalError if refused else JudgeError)(str(error)) from error


@contextlib.contextmanager
def relay_judge(judge: Judge | None, host: str) -> Iterator[Judge | None]:
    if not judge:
        yield None
        return

    async def ask(http: web.Request) -> web.Response:
        question = Question(**await http.clone(client_max_size=_MAX_QUESTION_BYTES).json())
        try:
            return web.json_response(await judge.ask(question))
        except JudgeError as error:
            return web.Response(status=422 if isinstance(error, JudgeRefusalError) else 400, text=ascii(str(error)))

    token = secrets.token_urlsafe(32)
    with serve_routes([web.post("/ask", ask)], host, 0, token) as url:
        yield RelayedJudge(url, token)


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

    return serve_routes([web.post("/reply", reply)], host, port, token)
