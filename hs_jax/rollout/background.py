"""Runs batches of episodes on a thread of their own, so that they go on while the caller trains."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future

from hs_jax.rollout.episode import EpisodeSpec
from hs_jax.rollout.pool import map_concurrently
from hs_jax.trajectory.episode import Episode


class Background:
    """All batches share one limit. The earlier goes first, and the next fills the room that its last episodes leave."""

    def __init__(self, run: Callable[[EpisodeSpec], Awaitable[Episode]], limit: int) -> None:
        self._run, self._limit, self._slots = run, limit, asyncio.Semaphore(limit)
        self._batches: set[asyncio.Task[list[Episode]]] = set()
        self._closing, started = asyncio.Event(), Future[asyncio.AbstractEventLoop]()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(started),), name="episodes", daemon=True)
        self._thread.start()
        self._loop = started.result()

    def start(self, specs: Sequence[EpisodeSpec]) -> Future[list[Episode]]:
        return asyncio.run_coroutine_threadsafe(self._batch(specs), self._loop)

    def close(self) -> None:
        """Cancels what is unfinished, and waits until its sandboxes are gone."""
        with contextlib.suppress(RuntimeError):  # A plugin's sys.exit() has ended the loop already.
            self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    async def _batch(self, specs: Sequence[EpisodeSpec]) -> list[Episode]:
        task = asyncio.current_task()
        assert task is not None
        self._batches.add(task)
        task.add_done_callback(self._batches.discard)
        return await map_concurrently(self._run, specs, self._limit, self._slots)

    async def _serve(self, started: Future[asyncio.AbstractEventLoop]) -> None:
        started.set_result(asyncio.get_running_loop())
        await self._closing.wait()
        for batch in self._batches:
            if not batch.cancelling():  # A second cancel would cut its cleaning up short.
                batch.cancel()
        await asyncio.gather(*self._batches, return_exceptions=True)


def wait_for(batch: Future[list[Episode]]) -> list[Episode]:
    """In an event loop, which Ctrl-C and SIGTERM know how to interrupt."""

    async def result() -> list[Episode]:
        return await asyncio.wrap_future(batch)

    return asyncio.run(result())
