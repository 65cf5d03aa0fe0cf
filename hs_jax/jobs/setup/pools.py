"""Chooses where a job's episodes run: in this process, or on Ray."""

import contextlib
from collections.abc import Iterator
from pathlib import PurePath

from hs_jax.acting.ray.connection import connected
from hs_jax.acting.ray.relay import open_relay, relay_judge
from hs_jax.acting.rollout.pool import LocalPool, Pool, RetryingPool, TellingPool
from hs_jax.acting.sandbox.kubernetes.manifests import name_run
from hs_jax.acting.tasks.judge import judge_of
from hs_jax.core.protocols import Engine, TextEngine
from hs_jax.core.settings import Settings


@contextlib.contextmanager
def open_pool(settings: Settings, engine: Engine | TextEngine, workdir: object = "") -> Iterator[Pool]:
    """One serves a whole run, training and evaluation alike. Its pods are labelled with the name of `workdir`."""
    name_run(PurePath(str(workdir)).name)
    with _plain_pool(settings, engine) as pool:
        yield TellingPool(RetryingPool(pool) if settings.sandbox.kind == "kubernetes" else pool)


@contextlib.contextmanager
def _plain_pool(settings: Settings, engine: Engine | TextEngine) -> Iterator[Pool]:
    judge = judge_of(settings.judge)
    if not settings.rollout.ray:
        yield LocalPool(engine, judge)
        return
    with connected(settings.rollout.ray) as host, open_relay(engine, host) as relay, relay_judge(judge, host) as remote:
        from hs_jax.acting.ray.pool import RayPool  # Ray is an extra.

        with contextlib.closing(RayPool(relay, settings.rollout.concurrency, remote)) as pool:
            yield pool
