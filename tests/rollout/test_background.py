import asyncio
import contextlib
import threading

import pytest

from hs_jax.rollout.background import Background, wait_for
from tests.support.processes import wait_until


def test_a_slow_episode_is_waited_for_while_the_next_batch_takes_the_free_slots():
    began, release = [], threading.Event()

    async def run(name):
        began.append(name)
        while name == "slow" and not release.is_set():
            await asyncio.sleep(0.001)
        return name

    with contextlib.closing(Background(run, limit=2)) as background:
        first, second = background.start(["slow", "a", "b", "c"]), background.start(["d", "e"])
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

    with contextlib.closing(Background(run, limit=3)) as background:
        cancelled, _ = background.start(["x"]), background.start(["y"])
        with pytest.raises(KeyError):
            wait_for(background.start(["bad"]))
        wait_until(lambda: len(events) == 2)
        cancelled.cancel()
    assert events == ["began", "began", "cleaned", "cleaned"]
