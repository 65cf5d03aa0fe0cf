"""An episode's time limit, which stands still while the episode waits for the engine, and the limit on that wait.

A busy engine must not cost the policy reward.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from hs_jax.core.errors import ContextOverflowError, EngineError
from hs_jax.core.protocols import LimitReachedError, PolicyEngine, ReplyRequest, Sample, SampleRequest
from hs_jax.core.trajectory.episode import Status
from hs_jax.core.trajectory.messages import Message, Reply


class ClockedEngine:
    """An `Engine` or a `TextEngine`, as one episode sees it."""

    def __init__(self, engine: Any, max_seconds: float) -> None:
        self.seconds = 0.0
        self._engine = engine
        self._max_seconds = self._in_all = max_seconds
        self._timeout: asyncio.Timeout | None = None
        self._waiting = 0
        self._since = time.monotonic()

    def allow(self, seconds: float) -> None:
        """From now on, and within the episode's limit."""
        self._max_seconds = min(self.seconds + seconds, self._in_all)

    @contextlib.asynccontextmanager
    async def time_limit(self) -> AsyncIterator[None]:
        self._since = time.monotonic()
        timeout = self._timeout = asyncio.timeout(self._max_seconds - self.seconds)
        try:
            async with timeout:
                yield
        except TimeoutError as error:
            if timeout.expired():
                raise LimitReachedError(Status.TIME_LIMIT) from error
            raise
        finally:
            self._timeout = None
            self._count_waiting(0)

    async def generate(self, request: SampleRequest) -> Sample:
        with self._stopped():
            return await self._engine.generate(request)

    async def reply(self, request: ReplyRequest) -> Reply:
        with self._stopped():
            return await self._engine.reply(request)

    async def wait_for(self, answer: Callable[[Message], Awaitable[str]], reply: Message) -> str:
        """A slow user must not cost the policy reward either."""
        self._count_waiting(+1)
        try:
            return await answer(reply)
        finally:
            self._count_waiting(-1)

    @contextlib.contextmanager
    def _stopped(self) -> Iterator[None]:
        self._count_waiting(+1)
        try:
            yield
        except (EngineError, ContextOverflowError):
            raise
        except Exception as error:
            raise EngineError(f"{type(error).__name__}: {error}") from error
        finally:
            self._count_waiting(-1)

    def _count_waiting(self, change: int) -> None:
        now = time.monotonic()
        if self._waiting == 0:
            self.seconds += now - self._since
        self._since = now
        self._waiting += change
        if self._timeout and not self._timeout.expired():
            deadline = asyncio.get_running_loop().time() + self._max_seconds - self.seconds
            self._timeout.reschedule(None if self._waiting else deadline)


class LimitedEngine:
    """An engine plugin whose requests fail after `seconds`, so that no episode waits for ever."""

    def __init__(self, engine: PolicyEngine, seconds: float) -> None:
        self._engine, self._seconds = engine, seconds
        self.publish, self.close = engine.publish, engine.close

    async def generate(self, request: SampleRequest) -> Sample:
        try:
            async with asyncio.timeout(self._seconds) as timeout:
                return await self._engine.generate(request)
        except TimeoutError as error:
            if timeout.expired():
                raise EngineError(f"engine.plugin gave no sample within engine.seconds={self._seconds:g}.") from error
            raise
