"""The HTTP side: routes, keys, the limit on bodies, and simulated streaming."""

import asyncio
import contextlib
import logging
import socket
import typing
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import jinja2
import pydantic
from aiohttp import web

from hs_jax.acting.chat.history import PrefillError
from hs_jax.acting.proxy.channel import Channel
from hs_jax.acting.proxy.chat_completions import ChatCompletions, openai_error
from hs_jax.acting.proxy.gemini import Gemini, gemini_error
from hs_jax.acting.proxy.mcp import answer_mcp
from hs_jax.acting.proxy.messages import Messages, anthropic_error
from hs_jax.acting.proxy.responses import Responses
from hs_jax.acting.proxy.wire import Exchange, RefusalError, read_body, tidy
from hs_jax.core.errors import EngineError, describe_problems
from hs_jax.core.protocols import ImageLimitError, LimitReachedError
from hs_jax.core.redaction import redact
from hs_jax.core.trajectory.messages import Reply
from hs_jax.core.trajectory.tree import CallRole

MAX_BODY_BYTES = 64 << 20  # An agent sends all its images again with each request.
KEEP_ALIVE_SECONDS = 10.0
ROLE_HEADER = "X-HS-Role"
MODELS_ROUTE = "/v1/models"

Handler = Callable[[web.Request, Channel, Any], Awaitable[web.StreamResponse]]  # It is given the body's JSON.

_QUIET = logging.Logger(__name__, logging.CRITICAL)  # A policy can send anything here, and must not fill the terminal.


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket, channel_of: Callable[[str], Channel], more_routes: Mapping[str, Handler] | None = None
) -> AsyncIterator[None]:
    """`channel_of` finds the episode of a key, or raises a refusal."""
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_refusals_in_the_vendors_shape])
    for path, handler in {**_ROUTES, **(more_routes or {})}.items():
        app.router.add_post(path, _with_channel(handler, channel_of))
    app.router.add_get(MODELS_ROUTE, _list_models)
    # When a client hangs up its sample is cancelled, so a reply that nobody saw is never recorded.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None, logger=_QUIET)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=1024).start()
        yield
    finally:
        await runner.cleanup()


def key_of(request: web.Request) -> str:
    named = (request.headers.get(name) for name in ("x-api-key", "x-goog-api-key", "api-key"))
    bearer = request.headers.get("Authorization", "").partition(" ")[2]
    return next(filter(None, (*named, bearer, request.query.get("key"))), "").strip()


@web.middleware
async def _refusals_in_the_vendors_shape(request: web.Request, handler: Any) -> web.StreamResponse:
    try:
        return await handler(request)
    except RefusalError as error:
        refusal = error
    except web.HTTPRequestEntityTooLarge:
        refusal = RefusalError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MB.")
    except web.RequestPayloadError:
        refusal = RefusalError(400, "The body does not fit its Content-Encoding or its Content-Length.")
    except web.HTTPException as error:
        refusal = RefusalError(error.status, f"There is no {request.method} {request.path}.")
    is_gemini, is_anthropic = ":" in request.path, request.path.startswith("/v1/messages")
    shape = gemini_error if is_gemini else anthropic_error if is_anthropic else openai_error
    return web.json_response(shape(refusal), status=refusal.status)


def _with_channel(handler: Handler, channel_of: Callable[[str], Channel]) -> Any:
    async def handle(request: web.Request) -> web.StreamResponse:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        body = read_body(await request.read())
        channel = channel_of(key_of(request))
        with _as_refusal(channel):
            return await handler(request, channel, body)

    return handle


@contextlib.contextmanager
def _as_refusal(channel: Channel) -> typing.Iterator[None]:
    """A bad request is only refused. Anything else also ends the episode, rather than have the agent retry."""
    try:
        yield
    except (RefusalError, ConnectionResetError):
        raise
    except pydantic.ValidationError as error:
        raise RefusalError(400, f"The request is not valid. {describe_problems(error)}.") from error
    except PrefillError as error:
        raise RefusalError(400, str(error)) from error
    except jinja2.TemplateError as error:
        raise RefusalError(400, f"The model's chat template refuses these messages: {error}") from error
    except LimitReachedError as error:
        channel.fail(error)
        said = str(error) if isinstance(error, ImageLimitError) else f"The episode has ended: {error.status}."
        raise RefusalError(400, said) from error
    except Exception as error:
        channel.fail(error)
        said = str(error) if isinstance(error, EngineError) else repr(error)
        raise RefusalError(500, redact(said)) from error  # This goes into the sandbox.


async def _generate(request: web.Request, channel: Channel, exchange: Exchange) -> web.StreamResponse:
    role: Any = request.headers.get(ROLE_HEADER)
    if role not in (None, *typing.get_args(CallRole)):
        raise RefusalError(400, f"{ROLE_HEADER} must be one of {', '.join(typing.get_args(CallRole))}.")
    reply = channel.start(tidy(exchange.messages), exchange.tools, role)
    try:
        # Nothing is sent at first, so that an error can still have its status.
        await asyncio.wait([reply], timeout=KEEP_ALIVE_SECONDS if exchange.streams else None)
        if not reply.done():
            return await _stream_slowly(request, channel, exchange, reply)
        if exchange.streams:
            return web.Response(text="".join(exchange.events(_result(reply))), content_type="text/event-stream")
        return web.json_response(exchange.answer(_result(reply)))
    finally:
        reply.cancel()


async def _stream_slowly(
    request: web.Request, channel: Channel, exchange: Exchange, reply: asyncio.Task[Reply]
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    await response.prepare(request)
    while not reply.done():
        await response.write(exchange.keep_alive().encode())
        await asyncio.wait([reply], timeout=KEEP_ALIVE_SECONDS)
    try:
        with _as_refusal(channel):
            rest = "".join(exchange.events(_result(reply)))
    except RefusalError as refusal:
        rest = exchange.error_event(refusal)
    await response.write_eof(rest.encode())
    return response


def _result(reply: asyncio.Task[Reply]) -> Reply:
    if reply.cancelled():
        raise RefusalError(400, "The episode ended before this reply was ready.")
    return reply.result()


async def _chat_completions(request: web.Request, channel: Channel, body: Any) -> web.StreamResponse:
    return await _generate(request, channel, ChatCompletions(body))


async def _responses(request: web.Request, channel: Channel, body: Any) -> web.StreamResponse:
    return await _generate(request, channel, Responses(body, channel.stored))


async def _conversations(request: web.Request, channel: Channel, body: Any) -> web.StreamResponse:
    return web.json_response(channel.stored.open_conversation(body))


async def _messages(request: web.Request, channel: Channel, body: Any) -> web.StreamResponse:
    return await _generate(request, channel, Messages(body))


async def _gemini(request: web.Request, channel: Channel, body: Any) -> web.StreamResponse:
    return await _generate(request, channel, Gemini(body, streams=request.match_info["method"].startswith("stream")))


async def _count_tokens(request: web.Request, channel: Channel, body: Any) -> web.StreamResponse:
    exchange, key = (Gemini(body), "totalTokens") if ":" in request.path else (Messages(body), "input_tokens")
    return web.json_response({key: channel.count_tokens(tidy(exchange.messages), exchange.tools)})


async def _mcp(request: web.Request, channel: Channel, body: Any) -> web.StreamResponse:
    if channel.toolbox is None:
        raise RefusalError(404, "This episode has no tools.")
    answer = await answer_mcp(body, channel.toolbox, structured="structured" in request.query)
    return web.Response(status=202) if answer is None else web.json_response(answer)


async def _list_models(request: web.Request) -> web.Response:
    model = {"id": "policy", "object": "model", "created": 0, "owned_by": "hs_jax"}
    return web.json_response({"object": "list", "data": [model]})


_GEMINI_MODEL = "/{version:v1|v1alpha|v1beta}/models/{model:.+}"
_ROUTES: dict[str, Handler] = {
    "/v1/chat/completions": _chat_completions,
    "/v1/responses": _responses,
    "/v1/conversations": _conversations,
    "/v1/messages": _messages,
    "/v1/messages/count_tokens": _count_tokens,
    _GEMINI_MODEL + ":{method:generateContent|streamGenerateContent}": _gemini,
    _GEMINI_MODEL + ":countTokens": _count_tokens,
    "/mcp": _mcp,
}
