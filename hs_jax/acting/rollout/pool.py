"""Where episodes run, and how many run at once."""

import asyncio
import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

from hs_jax.acting.rollout.episode import Environment, EpisodeSpec, run_episode
from hs_jax.acting.rollout.failures import RAN_AGAIN, UNSEEN, WENT_ON, has_unseen_images, lacks_its_image
from hs_jax.acting.tasks.judge import Judge
from hs_jax.core.protocols import Assignment, Engine, TextEngine
from hs_jax.core.seeds import derive_seed
from hs_jax.core.terminal import warn
from hs_jax.core.trajectory.episode import Episode, Status

BLOCKED_SECONDS = 30.0
RETRY_PAUSES = (1.0, 5.0, 20.0)
_MOST_TOLD = 20
_BLOCKED = (
    "All episodes stand still, because something blocks their event loop. In a plugin, use an async client such as "
    "openai.AsyncOpenAI, or wrap the blocking code in asyncio.to_thread."
)

Item = TypeVar("Item")
Result = TypeVar("Result")


class Pool(Protocol):
    async def run(self, spec: EpisodeSpec) -> Episode:
        """From any thread's event loop, and cancellable. It sets no limit: `map_concurrently` does."""


class LocalPool(NamedTuple):
    """Runs an episode on its caller's event loop."""

    engine: Engine | TextEngine
    judge: Judge | None = None

    async def run(self, spec: EpisodeSpec) -> Episode:
        return await run_episode(spec, self.engine, self.judge)


class TellingPool:
    """Tells of an exception that an episode went on from, once for each line that raises, and of unseen images."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._told = pool, set[str]()

    async def run(self, spec: EpisodeSpec) -> Episode:
        episode = await self._pool.run(spec)
        raised = episode.error.partition(WENT_ON)[2]
        if raised and (place := raised.rpartition("(")[2]) not in self._told and len(self._told) < _MOST_TOLD:
            self._told.add(place)
            warn(f"{episode.task}: {WENT_ON}{raised}")
        if UNSEEN not in self._told and has_unseen_images(episode):
            self._told.add(UNSEEN)
            warn(f"{episode.task}: {UNSEEN}")
        return episode


class RetryingPool:
    """Runs an episode again if its sandbox failed, as pods do. It keeps its seed."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._told = pool, set[str]()

    async def run(self, spec: EpisodeSpec) -> Episode:
        episode, causes = await self._pool.run(spec), list[str]()
        while (
            episode.status is Status.SANDBOX_ERROR and len(causes) < len(RETRY_PAUSES) and not lacks_its_image(episode)
        ):
            if (kind := episode.error[:20]) not in self._told and len(self._told) < _MOST_TOLD:
                self._told.add(kind)
                warn(f"{episode.task} runs again, as will each episode that fails like this: {episode.error}")
            await asyncio.sleep(RETRY_PAUSES[len(causes)])
            causes.append(episode.error)
            episode = await self._pool.run(spec)
        note = f"{RAN_AGAIN}{len(causes)} time(s), first because: {causes[0]}" if causes else ""
        return replace(episode, error="\n".join(filter(None, [note, episode.error])))


def plan_episodes(
    assignments: Sequence[Assignment], step: int, seed: int, environment: Environment
) -> list[EpisodeSpec]:
    """A group for each assignment. One that a step holds twice gets one group of twice the size."""
    return [
        EpisodeSpec(
            pair.task, pair.harness, step, rollout, episode_seed, environment, derive_seed(seed, step, pair.task)
        )
        for pair, count in Counter(assignments).items()
        for rollout in range(count * environment.rollout.group_size)
        for episode_seed in [derive_seed(seed, step, pair.task, pair.harness, rollout)]
    ]


async def map_concurrently(
    work: Callable[[Item], Awaitable[Result]],
    items: Iterable[Item],
    limit: int,
    shared: asyncio.Semaphore | None = None,
) -> list[Result]:
    """Results in the order of `items`. On a cancel or an error, all work has ended before this returns.

    Calls that run side by side keep one limit by sharing a semaphore of that size.
    """
    slots = shared or asyncio.Semaphore(limit)

    async def run(item: Item) -> Result:
        async with slots:
            return await work(item)

    # Enough threads for each episode to run a blocking agent in one, while its sandbox ends in another.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * limit))
    try:
        with warning_if_blocked():
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(run(item)) for item in items]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


@contextlib.contextmanager
def warning_if_blocked() -> Iterator[None]:
    """A blocking client that calls the episode's own endpoint would wait for ever, and without a word."""
    loop, done = asyncio.get_running_loop(), threading.Event()

    def watch() -> None:
        while not done.wait(BLOCKED_SECONDS):
            with contextlib.suppress(RuntimeError):  # The loop has just closed.
                loop.call_soon_threadsafe((alive := threading.Event()).set)
                if not (alive.wait(BLOCKED_SECONDS) or done.is_set()):
                    logging.getLogger(__name__).warning(_BLOCKED)
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
