"""From graded episodes to what the update consumes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from hs_jax.learn.advantages import group_advantages
from hs_jax.learn.packing import Packed, pack
from hs_jax.learn.paths import Path, episode_paths
from hs_jax.settings import LossSettings
from hs_jax.trajectory.episode import Episode


@dataclass(frozen=True)
class Batch:
    packed: Packed
    denominator: float  # The weight of all trained tokens, counted before any is left out or packed.
    advantages: Float[np.ndarray, "episodes"]  # Empty where the targets were not sampled.


def grpo_batch(
    episodes: Sequence[Episode], loss: LossSettings, buckets: Sequence[int], rows_per_batch: int, skip_flat_groups: bool
) -> Batch:
    advantages = group_advantages(
        [episode.reward for episode in episodes],
        [episode.group for episode in episodes],
        epsilon=loss.advantage_epsilon,
        ddof=int(loss.advantage_std == "sample"),
    )
    paths = [
        (episode.group, path)
        for index, episode in enumerate(episodes)
        if episode.grade is not None and not episode.dropped
        for path in episode_paths(episode.calls, index, advantages[index], role_weights(loss))
    ]
    denominator = _total_weight([path for _, path in paths])
    if skip_flat_groups and not (loss.kl or loss.entropy):
        # Such groups add exactly nothing to the gradient. One path always stays, to measure the gap on.
        informative = {episode.group for episode, advantage in zip(episodes, advantages, strict=True) if advantage}
        paths = [(group, path) for group, path in paths if group in informative] or paths[:1]
    return Batch(pack([path for _, path in paths], buckets, rows_per_batch), denominator, advantages)


def sft_batch(paths: Sequence[Path], buckets: Sequence[int], rows_per_batch: int) -> Batch:
    return Batch(pack(paths, buckets, rows_per_batch), _total_weight(paths), np.zeros(0))


def role_weights(loss: LossSettings) -> dict[str, float]:
    return {"main": 1.0, "summary": loss.summary_weight, "subagent": loss.subagent_weight, "dead": loss.dead_weight}


def _total_weight(paths: Sequence[Path]) -> float:
    return float(sum(path.targets.weight.sum(dtype=np.float64) for path in paths))
