import asyncio
import contextlib
import threading

import pytest

from hs_jax.acting.rollout.pool import map_concurrently
from hs_jax.core.background import BackgroundLoop, wait_for
from tests.support.processes import wait_until


@contextlib.contextmanager
def batches_of(run, limit):
    slots = asyncio.Semaphore(limit)
    with contextlib.closing(BackgroundLoop("test")) as background:
        yield lambda names: background.submit(map_concurrently(run, names, limit, slots))


def test_a_slow_episode_is_waited_for_while_the_next_batch_takes_the_free_slots():
    began, release = [], threading.Event()

    async def run(name):
        began.append(name)
        while name == "slow" and not release.is_set():
            await asyncio.sleep(0.001)
        return name

    with batches_of(run, limit=2) as start:
        first, second = start(["slow", "a", "b", "c"]), start(["d", "e"])
        assert wait_for(second) == ["d", "e"]
        assert not first.done()
        release.set()
        assert wait_for(first) == ["slow", "a", "b", "c"]
    assert began == ["slow", *"abcde"]


def test_an_error_reaches_its_waiter_and_closing_lets_the_rest_clean_up():
    events = []

    async def run(name):
        if name == "bad":
            raise KeyError(name)
        try:
            events.append("began")
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            events.append("cleaned")

    with batches_of(run, limit=3) as start:
        cancelled, _ = start(["x"]), start(["y"])
        with pytest.raises(KeyError):
            wait_for(start(["bad"]))
        wait_until(lambda: len(events) == 2)
        cancelled.cancel()
    assert events == ["began", "began", "cleaned", "cleaned"]
