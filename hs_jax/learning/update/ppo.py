"""From graded episodes and a critic to PPO's batches.

Each root-to-leaf path of an episode is a trajectory that ends in the episode's reward. Its steps are the trained
tokens alone, so an observation neither discounts the return nor has a value of its own.
"""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from hs_jax.core.settings import LossSettings, PpoSettings
from hs_jax.core.trajectory.episode import Episode
from hs_jax.learning.update.advantages import generalised_advantages
from hs_jax.learning.update.batch import Batch, role_weights, token_mean_batch, trainable
from hs_jax.learning.update.packing import pack
from hs_jax.learning.update.paths import Path, episode_paths, join_targets
from hs_jax.learning.update.rows import PLAIN, RowForm, Rows

Critic = Callable[[Sequence[Rows]], Sequence[Float[np.ndarray, "rows targets"]]]
PerSampledToken = Float[np.ndarray, "sampled"]  # Of one episode, by the targets' `offset`.


def ppo_batches(
    minibatches: Sequence[Sequence[Episode]],
    critic: Critic,
    loss: LossSettings,
    settings: PpoSettings,
    buckets: Sequence[int],
    rows_per_batch: int,
    form: RowForm = PLAIN,
) -> list[Batch]:
    """Episodes are numbered, and advantages whitened, across all the minibatches."""
    episodes = [episode for part in minibatches for episode in part]
    once = {index: episode_paths(episode.calls, index, 0, role_weights(loss)) for index, episode in trainable(episodes)}
    flat = [path for paths in once.values() for path in paths]
    micro_batches = pack(flat, buckets, rows_per_batch, form._replace(experts=None)).micro_batches
    values = _by_episode(episodes, micro_batches, critic(micro_batches))

    paths: dict[int, list[Path]] = {}
    for index, episode in trainable(episodes):
        whole = episode_paths(episode.calls, index, 0, role_weights(loss), repeat_shared=True)
        paths[index] = [_with_advantages(path, values[index], episode.reward or 0.0, settings) for path in whole]
        if settings.form == "tree":
            paths[index] = _averaged_onto(once[index], paths[index], values[index])
    if settings.whiten:
        paths = _whitened(paths)

    batches, first = [], 0
    for part in minibatches:
        members = [paths.get(index, []) for index in range(first, first + len(part))]
        means = np.array([join_targets([p.targets for p in own]).advantage.mean() if own else 0.0 for own in members])
        flat = [path for own in members for path in own]
        batches.append(token_mean_batch(flat, buckets, rows_per_batch, means, form))
        first += len(part)
    return batches


def _by_episode(
    episodes: Sequence[Episode], micro_batches: Sequence[Rows], values: Sequence[np.ndarray]
) -> list[PerSampledToken]:
    starts = np.cumsum([0, *(sum(len(call.tokens.sampled) for call in e.calls if call.tokens) for e in episodes)])
    joined = np.zeros(starts[-1], np.float32)
    for rows, column in zip(micro_batches, values, strict=True):
        real = rows.targets.weight > 0
        joined[starts[rows.targets.episode[real]] + rows.targets.offset[real]] = column[real]
    return np.split(joined, starts[1:-1])


def _with_advantages(path: Path, values: PerSampledToken, reward: float, settings: PpoSettings) -> Path:
    own = values[path.targets.offset]
    return _with_columns(path, generalised_advantages(own, reward, settings.gamma, settings.gae_lambda), own)


def _averaged_onto(paths: Sequence[Path], whole: Sequence[Path], values: PerSampledToken) -> list[Path]:
    """A token that several paths share is trained once, on the mean of their advantages."""
    sums, counts = np.zeros(len(values)), np.zeros(len(values))
    for path in whole:
        sums[path.targets.offset] += path.targets.advantage
        counts[path.targets.offset] += 1
    means = sums / np.maximum(counts, 1)
    return [_with_columns(path, means[path.targets.offset], values[path.targets.offset]) for path in paths]


def _with_columns(path: Path, advantages: np.ndarray, values: np.ndarray) -> Path:
    advantages = advantages.astype(np.float32)
    return path._replace(
        targets=path.targets._replace(advantage=advantages, old_value=values, value_target=advantages + values)
    )


def _whitened(paths: dict[int, list[Path]]) -> dict[int, list[Path]]:
    """To mean 0 and variance 1 over the trained tokens. The critic's targets stay as they are."""
    if not (parts := [path.targets for own in paths.values() for path in own]):
        return paths
    joined = join_targets(parts)
    advantages = joined.advantage.astype(np.float64)
    mean = np.average(advantages, weights=joined.weight)
    deviation = np.sqrt(np.average((advantages - mean) ** 2, weights=joined.weight) + 1e-8)

    def whiten(path: Path) -> Path:
        advantage = ((path.targets.advantage - mean) / deviation).astype(np.float32)
        return path._replace(targets=path.targets._replace(advantage=advantage))

    return {index: [whiten(path) for path in own] for index, own in paths.items()}
