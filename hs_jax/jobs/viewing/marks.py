"""Which tokens are in the loss, read from the very paths that the packer is given."""

from collections.abc import Iterable, Sequence

import numpy as np

from hs_jax.core.settings import LossSettings
from hs_jax.core.trajectory.tree import Call, tokens_of
from hs_jax.jobs.viewing.screen import Mark
from hs_jax.learning.update.batch import role_weights
from hs_jax.learning.update.paths import Path


def mark_calls(calls: Sequence[Call], paths: Iterable[Path], loss: LossSettings) -> list[Mark]:
    ends = np.cumsum([len(tokens_of(call).sampled) for call in calls], dtype=int)
    weights = np.zeros(ends.max(initial=0))
    for path in paths:
        weights[path.targets.offset] = path.targets.weight
    return [_mark(call, own, loss) for call, own in zip(calls, np.split(weights, ends), strict=False)]


def _mark(call: Call, weights: np.ndarray, loss: LossSettings) -> Mark:
    """Only SFT's limit on length divides a reply, so its trained tokens come first."""
    trained, weight = int(np.count_nonzero(weights)), weights.max(initial=0)
    if idle := [kind for kind in (call.role, *["dead"] * call.dead) if not role_weights(loss)[kind]]:
        return Mark(trained, f"not trained since loss.{idle[0]}_weight is 0")
    notes = {f"weight {weight:g}": weight not in (0, 1), "past the limit on length": trained < len(weights)}
    return Mark(trained, ", ".join(note for note, holds in notes.items() if holds))
