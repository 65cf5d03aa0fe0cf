"""From graded episodes to what the update consumes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from hs_jax.core.settings import LossSettings
from hs_jax.core.trajectory.episode import Episode
from hs_jax.learning.update.advantages import group_advantages
from hs_jax.learning.update.packing import Packed, pack
from hs_jax.learning.update.paths import Path, episode_paths
from hs_jax.learning.update.rows import PLAIN, RowForm


@dataclass(frozen=True)
class Batch:
    """The data of one optimiser update."""

    packed: Packed
    tokens: float  # The weight of all trained tokens, counted before any is left out or packed.
    denominator: float  # What the sum of their losses is divided by.
    advantages: Float[np.ndarray, "episodes"]  # Empty where the targets were not sampled.


def grpo_batch(
    episodes: Sequence[Episode],
    loss: LossSettings,
    buckets: Sequence[int],
    rows_per_batch: int,
    skip_flat_groups: bool,
    response_tokens: int = 0,
    form: RowForm = PLAIN,
) -> Batch:
    """Dr.GRPO (arXiv 2503.20783) does not scale advantages, and counts each episode as `response_tokens` long."""
    unbiased = loss.algorithm == "dr_grpo"
    assert response_tokens or not unbiased
    advantages = group_advantages(
        [episode.reward for episode in episodes],
        [episode.group for episode in episodes],
        scale=not unbiased,
        epsilon=loss.advantage_epsilon,
        ddof=int(loss.advantage_std == "sample"),
    )
    paths = [
        (episode.group, path)
        for index, episode in trainable(episodes)
        for path in episode_paths(episode.calls, index, advantages[index], role_weights(loss))
    ]
    tokens = _total_weight([path for _, path in paths])
    denominator = len(list(trainable(episodes))) * response_tokens if unbiased else tokens
    if skip_flat_groups and not (loss.kl or loss.entropy):
        # Such groups add exactly nothing to the gradient. One path always stays, to measure the gap on.
        informative = {episode.group for episode, advantage in zip(episodes, advantages, strict=True) if advantage}
        paths = [(group, path) for group, path in paths if group in informative] or paths[:1]
    return Batch(pack([path for _, path in paths], buckets, rows_per_batch, form), tokens, denominator, advantages)


def token_mean_batch(
    paths: Sequence[Path],
    buckets: Sequence[int],
    rows_per_batch: int,
    advantages: Sequence[float] | np.ndarray = (),
    form: RowForm = PLAIN,
) -> Batch:
    tokens = _total_weight(paths)
    return Batch(pack(paths, buckets, rows_per_batch, form), tokens, tokens, np.asarray(advantages))


def split_into_minibatches(episodes: Sequence[Episode], count: int, seed: int) -> list[list[Episode]]:
    """Whole groups, dealt at random: a group shares its baseline and its prompt. None is empty."""
    groups = list(dict.fromkeys(episode.group for episode in episodes))
    part_of = dict(zip(groups, np.random.default_rng(seed).permutation(len(groups)) % count, strict=True))
    return [[e for e in episodes if part_of[e.group] == part] for part in range(min(count, len(groups)))]


def trainable(episodes: Sequence[Episode]) -> Iterator[tuple[int, Episode]]:
    return ((index, e) for index, e in enumerate(episodes) if e.grade is not None and not e.dropped)


def role_weights(loss: LossSettings) -> dict[str, float]:
    return {"main": 1.0, "summary": loss.summary_weight, "subagent": loss.subagent_weight, "dead": loss.dead_weight}


def _total_weight(paths: Sequence[Path]) -> float:
    return float(sum(path.targets.weight.sum(dtype=np.float64) for path in paths))
