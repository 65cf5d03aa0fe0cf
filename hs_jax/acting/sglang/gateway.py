"""Serves any engine over SGLang's wire, so that a remote worker needs only `SglangClient`."""

import contextlib
import hmac
import socket
from collections.abc import Iterator
from typing import Any

import pydantic
from aiohttp import web
from yarl import URL

from hs_jax.acting.sglang.client import check_token
from hs_jax.acting.sglang.wire import Generate, reply_body
from hs_jax.core.background import BackgroundLoop
from hs_jax.core.errors import ContextOverflowError, UserError, describe_problems
from hs_jax.core.protocols import Engine

MAX_BODY_BYTES = 1 << 30  # A request holds all the images of its episode.


@contextlib.contextmanager
def serve_engine(engine: Engine, host: str = "127.0.0.1", port: int = 0, token: str = "") -> Iterator[str]:
    """Yields the URL. `engine.generate` is called from a thread of the gateway's own."""

    async def generate(http: web.Request) -> web.Response:
        try:
            request = Generate.model_validate_json(await http.read()).request()
        except pydantic.ValidationError as error:
            return _refusal(400, f"The request is not valid. {describe_problems(error)}.")
        except (ValueError, UserError) as error:
            return _refusal(400, f"The request's images are not valid: {error}")
        try:
            return web.json_response(reply_body(await engine.generate(request), request))
        except Exception as error:  # No 5xx, which a client would try again: the engine has had its own tries.
            return _refusal(413 if isinstance(error, ContextOverflowError) else 400, str(error) or repr(error))

    # A client that aborts has hung up first, and that has cancelled its sample.
    routes = [web.post("/generate", generate), web.post("/abort_request", _agree)]
    with serve_routes(routes, host, port, token) as url:
        yield url


@contextlib.contextmanager
def serve_routes(routes: list[web.RouteDef], host: str, port: int, token: str) -> Iterator[str]:
    check_token(host, token)

    @web.middleware
    async def authorise(request: web.Request, handler: Any) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if token and not hmac.compare_digest(given, f"Bearer {token}".encode()):
            return _refusal(401, "The token is missing or wrong.")
        return await handler(request)

    async def start(listener: socket.socket) -> web.AppRunner:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[authorise])
        app.add_routes([*routes, web.get("/health", _agree)])
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        return runner

    with _listen(host, port) as listener, contextlib.closing(BackgroundLoop("gateway")) as loop:
        runner = loop.submit(start(listener)).result()
        try:
            name = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
            yield str(URL.build(scheme="http", host=name, port=listener.getsockname()[1]))
        finally:
            loop.submit(runner.cleanup()).result()


async def _agree(http: web.Request) -> web.Response:
    return web.Response()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"The engine cannot be served at {host}, port {port}: {error}.") from error


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)
