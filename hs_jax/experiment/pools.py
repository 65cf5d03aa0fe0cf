"""Chooses where a job's episodes run: in this process, or on Ray."""

import contextlib
from collections.abc import Iterator

from hs_jax.protocols import Engine, TextEngine
from hs_jax.rollout.pool import LocalPool, Pool
from hs_jax.rollout.remote.connection import connected
from hs_jax.rollout.remote.relay import open_relay, relay_judge
from hs_jax.settings import Settings
from hs_jax.tasks.judge import judge_of


@contextlib.contextmanager
def open_pool(settings: Settings, engine: Engine | TextEngine) -> Iterator[Pool]:
    """One serves a whole run, training and evaluation alike."""
    judge = judge_of(settings.judge)
    if not settings.rollout.ray:
        yield LocalPool(engine, judge)
        return
    with connected(settings.rollout.ray) as host, open_relay(engine, host) as relay, relay_judge(judge, host) as remote:
        from hs_jax.rollout.remote.pool import RayPool  # Ray is an extra.

        with contextlib.closing(RayPool(relay, settings.rollout.concurrency, remote)) as pool:
            yield pool
