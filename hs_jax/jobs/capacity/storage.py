"""The room that a run's checkpoints take, before Orbax compresses them a little."""

import jax

from hs_jax.core.settings import Settings
from hs_jax.jobs.capacity.estimate import abstract_states
from hs_jax.jobs.capacity.workload import Workload


def checkpoint_plan(work: Workload) -> dict[str, int]:
    """A checkpoint holds each model's weights, also those that LoRA freezes, and Adam's moments."""
    one = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(abstract_states(work)))
    kept = _kept(work.settings)
    return {"bytes": one, "kept": kept, "kept_bytes": kept * one}


def _kept(settings: Settings) -> int:
    """At the end of a run that is never stopped. The best may be one more."""
    rules, last = settings.checkpoint, settings.train.steps
    saved = [*range(rules.every, last, rules.every), last]
    kept = {*saved[-rules.keep :], *(step for step in saved if rules.keep_every and step % rules.keep_every == 0)}
    return len(kept) + bool(rules.best)
