"""Time limits that stand still while a sandbox starts. A pod can take minutes, which must not cost the policy."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar

_AROUND: ContextVar[tuple["Stopwatch", ...]] = ContextVar("stopwatches", default=())


class Stopwatch:
    def __init__(self, max_seconds: float) -> None:
        self.seconds = 0.0
        self._max_seconds = self._in_all = max_seconds
        self._timeout: asyncio.Timeout | None = None
        self._waiting = 0
        self._since = time.monotonic()

    @property
    def has_time_left(self) -> bool:
        return self.seconds < self._in_all

    def allow(self, seconds: float) -> None:
        """From now on, and within the whole limit."""
        self._max_seconds = min(self.seconds + seconds, self._in_all)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.Timeout]:
        """Like `asyncio.timeout`, for the time that is left."""
        self._since, outer = time.monotonic(), _AROUND.set((*_AROUND.get(), self))
        try:
            async with asyncio.timeout(self._max_seconds - self.seconds) as self._timeout:
                yield self._timeout
        finally:
            self._timeout = None
            self._count_waiting(0)
            _AROUND.reset(outer)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self._count_waiting(+1)
        try:
            yield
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


@contextlib.contextmanager
def all_stopped() -> Iterator[None]:
    """Those that the caller runs under."""
    with contextlib.ExitStack() as stack:
        for stopwatch in _AROUND.get():
            stack.enter_context(stopwatch.stopped())
        yield
