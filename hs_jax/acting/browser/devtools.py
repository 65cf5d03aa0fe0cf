"""Starts Chromium in a sandbox, and speaks its DevTools protocol.

Chromium's pipe is a connection to a port of the sandbox, which closes before any page loads. So the sandbox needs no
driver, and nothing in it can reach the protocol.
"""

import asyncio
import contextlib
import itertools
import json
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from hs_jax.core.errors import SandboxError, ToolError
from hs_jax.core.protocols import LimitReachedError, Sandbox
from hs_jax.core.trajectory.episode import Status

Json = dict[str, Any]

CHROMIUM = "chromium-headless-shell"
PATIENCE_SECONDS = 60.0
_PORT, _LONGEST_MESSAGE = 47802, 256 << 20
_FONTS = Path(__file__).with_name("fonts.conf").read_bytes()
_START = """
import os, socket, sys
with open("/tmp/fonts.conf", "wb") as fonts:
    fonts.write(sys.stdin.buffer.read())
pipe = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
pipe.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
os.set_inheritable(os.dup2(pipe.fileno(), 3), True)
os.dup2(3, 4)
os.execvpe(sys.argv[2], sys.argv[2:], dict(os.environ, FONTCONFIG_FILE=fonts.name))
"""
_FLAGS = (
    *("--remote-debugging-pipe", "--user-data-dir=/tmp/profile", "--disable-background-networking"),
    *("--no-sandbox", "--no-zygote"),  # Its own sandbox needs namespaces, which ours denies.
    *("--disable-gpu", "--disable-software-rasterizer", "--disable-site-isolation-trials"),
    *("--deterministic-mode", "--disable-smooth-scrolling", "--disable-partial-raster"),
)


class DevTools:
    """A browser that has died or hangs raises `LimitReachedError`, since a policy can cause that."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self.session = ""  # Of the page, once there is one.
        self.handlers: dict[str, Callable[[Json], object]] = {}
        self._writer, self._numbers = writer, itertools.count(1)
        self._waiting: dict[int | str, asyncio.Future[Json | None]] = {}  # By a command's number, or an event's name.

    def send(self, method: str, **parameters: Any) -> int:
        """Without waiting for the answer."""
        command = {"id": (number := next(self._numbers)), "method": method, "params": parameters}
        if not self._writer.is_closing():
            self._writer.write(json.dumps(command | {"sessionId": self.session} if self.session else command).encode())
            self._writer.write(b"\0")
        return number

    async def call(self, method: str, **parameters: Any) -> Json:
        answer = await self.wait_for(self.send(method, **parameters))
        if "error" in answer:
            raise ToolError(f"the browser could not do that: {answer['error'].get('message')}")
        return answer["result"]

    async def wait_for(self, key: int | str) -> Json:
        """For the answer to a command that was just sent, or for the next event of that name."""
        self._waiting[key] = arrived = asyncio.get_running_loop().create_future()
        if not self._writer.is_closing():
            await asyncio.wait([arrived], timeout=PATIENCE_SECONDS)
        if not (arrived.done() and (message := arrived.result())):
            self._writer.close()
            raise LimitReachedError(Status.SANDBOX_LOST)
        return message

    async def read(self, reader: asyncio.StreamReader) -> None:
        try:
            with contextlib.suppress(EOFError, OSError, asyncio.LimitOverrunError):
                while True:
                    message = json.loads((await reader.readuntil(b"\0"))[:-1].decode(errors="replace"))
                    if (key := message.get("id") or message["method"]) == "Inspector.targetCrashed":
                        return
                    if key in self.handlers:
                        self.handlers[key](message["params"])
                    if key in self._waiting:
                        self._waiting.pop(key).set_result(message)
        finally:
            self._writer.close()
            while self._waiting:
                self._waiting.popitem()[1].set_result(None)


@contextlib.asynccontextmanager
async def chromium(sandbox: Sandbox) -> AsyncIterator[DevTools]:
    """It draws a frame only when it is told to."""
    tasks: list[asyncio.Task[Any]] = []
    try:
        with await sandbox.listen(_PORT) as listener:
            listener.setblocking(False)
            command = ["python3", "-I", "-S", "-c", _START, str(listener.getsockname()[1]), CHROMIUM, *_FLAGS]
            running = asyncio.create_task(sandbox.run(command, seconds=None, stdin=_FONTS))
            accepting = asyncio.create_task(asyncio.get_running_loop().sock_accept(listener))
            tasks += [running, accepting]
            await asyncio.wait(tasks, timeout=PATIENCE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            accepting.cancel()
            await asyncio.wait([accepting])
        if accepting.cancelled():
            raise await _why_not(running)
        reader, writer = await asyncio.open_connection(sock=accepting.result()[0], limit=_LONGEST_MESSAGE)
        with contextlib.closing(writer):
            tools = DevTools(writer)
            tasks.append(asyncio.create_task(tools.read(reader)))
            try:
                await tools.call("Browser.getVersion")
            except LimitReachedError as error:
                raise await _why_not(running) from error
            yield tools
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _why_not(running: asyncio.Task[Any]) -> SandboxError:
    await asyncio.wait([running], timeout=1)
    said = (running.exception() or running.result().stderr[-1000:].decode(errors="replace")) if running.done() else ""
    return SandboxError(f"Chromium did not start. {said}".strip())
