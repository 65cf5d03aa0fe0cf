"""An event loop in a thread of its own, which runs on while its owner blocks."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


class BackgroundLoop:
    def __init__(self, name: str) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop, self._stop = self._runner.get_loop(), asyncio.Event()
        self._submitted: set[asyncio.Task[Any]] = set()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(self._tracked(work), self._loop)

    def close(self) -> None:
        """Cancels what is unfinished, and waits for it to end."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()

    def _run(self) -> None:
        with self._runner:
            self._runner.run(self._until_closed())

    async def _tracked(self, work: Coroutine[Any, Any, Result]) -> Result:
        task = asyncio.current_task()
        assert task is not None
        self._submitted.add(task)
        task.add_done_callback(self._submitted.discard)
        return await work

    async def _until_closed(self) -> None:
        """The runner would cancel every task, also those that a parent cancels, and so cut their cleaning up short."""
        await self._stop.wait()
        for task in self._submitted:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*self._submitted, return_exceptions=True)


def wait_for(work: Future[Result]) -> Result:
    """In an event loop, which Ctrl-C and SIGTERM know how to interrupt."""

    async def result() -> Result:
        return await asyncio.wrap_future(work)

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(result())
    return work.result()  # Loops cannot be nested.
