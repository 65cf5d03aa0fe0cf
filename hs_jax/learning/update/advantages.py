"""Advantages: relative to a group, or to a critic."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Float

_SAME_REWARD = 1e-9


def group_advantages(
    rewards: Sequence[float | None],
    groups: Sequence[Hashable],
    *,
    scale: bool = True,
    epsilon: float = 1e-6,
    ddof: int = 0,
) -> Float[np.ndarray, "episodes"]:
    """A = (r - mean(r)) / (std(r) + epsilon) within each group (GRPO: Shao et al., arXiv 2402.03300).

    Groups are found by key, not by position. An episode without a reward gets 0 and stays out of the
    statistics. Equal rewards give exactly 0, so rounding is never scaled up into a signal.
    """
    members = defaultdict(list)
    for index, (reward, group) in enumerate(zip(rewards, groups, strict=True)):
        if reward is not None:
            members[group].append(index)
    advantages = np.zeros(len(rewards))
    for indices in members.values():
        values = np.array([rewards[index] for index in indices], np.float64)
        if np.ptp(values) > _SAME_REWARD:
            advantages[indices] = (values - values.mean()) / (values.std(ddof=ddof) + epsilon if scale else 1)
    return advantages


def generalised_advantages(
    values: Float[np.ndarray, "steps"], reward: float, gamma: float, gae_lambda: float
) -> Float[np.ndarray, "steps"]:
    """A_t = d_t + gamma lambda A_t+1 with d_t = r_t + gamma V_t+1 - V_t (GAE, arXiv 1506.02438).

    The reward comes with the last step, after which the value is 0.
    """
    values = values.astype(np.float64)
    errors = np.append(gamma * values[1:], reward)[: len(values)] - values
    backwards = itertools.accumulate(errors[::-1].tolist(), lambda later, error: error + gamma * gae_lambda * later)
    return np.array(list(backwards))[::-1]
