"""An episode's time limit, which stands still while the episode waits for the engine, and the limit on that wait.

A busy engine must not cost the policy reward.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from hs_jax.acting.sandbox.stopwatch import Stopwatch
from hs_jax.core.errors import ContextOverflowError, EngineError
from hs_jax.core.protocols import LimitReachedError, PolicyEngine, ReplyRequest, Sample, SampleRequest
from hs_jax.core.trajectory.episode import Status
from hs_jax.core.trajectory.messages import Message, Reply


class ClockedEngine(Stopwatch):
    """An `Engine` or a `TextEngine`, as one episode sees it."""

    def __init__(self, engine: Any, max_seconds: float) -> None:
        super().__init__(max_seconds)
        self._engine = engine

    @contextlib.asynccontextmanager
    async def time_limit(self) -> AsyncIterator[None]:
        try:
            async with self.running() as timeout:
                yield
        except TimeoutError as error:
            if timeout.expired():
                raise LimitReachedError(Status.TIME_LIMIT) from error
            raise

    async def generate(self, request: SampleRequest) -> Sample:
        with self._asking():
            return await self._engine.generate(request)

    async def reply(self, request: ReplyRequest) -> Reply:
        with self._asking():
            return await self._engine.reply(request)

    async def wait_for(self, answer: Callable[[Message], Awaitable[str]], reply: Message) -> str:
        """A slow user must not cost the policy reward either."""
        with self.stopped():
            return await answer(reply)

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            with self.stopped():
                yield
        except (EngineError, ContextOverflowError):
            raise
        except Exception as error:
            raise EngineError(f"{type(error).__name__}: {error}") from error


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
