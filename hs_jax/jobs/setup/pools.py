"""Chooses where a job's episodes run: in this process, or on Ray."""

import contextlib
from collections.abc import Iterator

from hs_jax.acting.ray.connection import connected
from hs_jax.acting.ray.relay import open_relay, relay_judge
from hs_jax.acting.rollout.pool import LocalPool, Pool, TellingPool
from hs_jax.acting.tasks.judge import judge_of
from hs_jax.core.protocols import Engine, TextEngine
from hs_jax.core.settings import Settings


@contextlib.contextmanager
def open_pool(settings: Settings, engine: Engine | TextEngine) -> Iterator[Pool]:
    """One serves a whole run, training and evaluation alike."""
    judge = judge_of(settings.judge)
    if not settings.rollout.ray:
        yield TellingPool(LocalPool(engine, judge))
        return
    with connected(settings.rollout.ray) as host, open_relay(engine, host) as relay, relay_judge(judge, host) as remote:
        from hs_jax.acting.ray.pool import RayPool  # Ray is an extra.

        with contextlib.closing(RayPool(relay, settings.rollout.concurrency, remote)) as pool:
            yield TellingPool(pool)
