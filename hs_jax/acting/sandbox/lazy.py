"""The sandbox of a task without a workspace. Most such episodes never use it, and then none starts."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence
from typing import Any, Self

from hs_jax.acting.sandbox.stopwatch import all_stopped
from hs_jax.core.protocols import CommandResult, Sandbox


class LazySandbox:
    workspace = "/root/workspace"

    def __init__(self, make: Callable[[str], Sandbox]) -> None:
        self._make, self._starting, self._stack = make, asyncio.Lock(), contextlib.AsyncExitStack()
        self._started: Sandbox | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: Any) -> None:
        await self._stack.__aexit__(*exception)

    async def run(self, argv: Sequence[str], **options: Any) -> CommandResult:
        return await (await self._real()).run(argv, **options)

    async def listen(self, port: int) -> socket.socket:
        return await (await self._real()).listen(port)

    async def stop_processes(self) -> None:
        if self._started:
            await self._started.stop_processes()

    async def _real(self) -> Sandbox:
        with all_stopped():  # Also for a caller that waits for another to start it.
            async with self._starting:
                self._started = self._started or await self._stack.enter_async_context(self._make(self.workspace))
        return self._started
