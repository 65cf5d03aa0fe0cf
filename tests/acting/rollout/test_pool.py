import asyncio
import logging
import threading

from hs_jax.acting.rollout import pool


async def test_each_episode_can_block_in_a_thread_of_its_own():
    everyone = threading.Barrier(64, timeout=60)
    arrivals = await pool.map_concurrently(lambda _: asyncio.to_thread(everyone.wait), range(64), 64)
    assert sorted(arrivals) == list(range(64))


async def test_blocking_the_loop_is_named_while_it_lasts(monkeypatch):
    monkeypatch.setattr(pool, "BLOCKED_SECONDS", 0.01)
    warned = threading.Event()
    monkeypatch.setattr(logging.getLogger(pool.__name__), "warning", lambda text: "to_thread" in text and warned.set())

    async def block(_):
        return warned.wait(60)

    assert await pool.map_concurrently(block, [0], 1) == [True]
