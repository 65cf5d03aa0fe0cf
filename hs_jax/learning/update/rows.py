"""Tree rows: a forest of token sequences in depth-first order, and the tokens to predict from it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

Integers = Int[Array | np.ndarray, "*rows targets"]
Floats = Float[Array | np.ndarray, "*rows targets"]


class Targets(NamedTuple):
    """A list apart from the tokens: a branch point has several, and so has a token that two rollouts share."""

    source: Integers  # The token in the row after which this one was sampled.
    token: Integers
    episode: Integers  # Its index in the batch.
    offset: Integers  # Among the episode's sampled tokens, in the order of its calls.
    weight: Floats  # 0 for padding.
    advantage: Floats
    rollout_logprob: Floats
    old_value: Floats  # These two are PPO's: the critic's value before the step, and what it should have been.
    value_target: Floats


def blank_targets(*shape: int) -> Targets:
    """All padding."""
    return Targets(*[np.zeros(shape, np.int32)] * 4, *[np.zeros(shape, np.float32)] * 5)


class Rows(NamedTuple):
    """Key k is visible to query q exactly when k <= q < subtree_end[k]. Padding sees only itself."""

    token: Int[Array | np.ndarray, "*rows tokens"]
    position: Int[Array | np.ndarray, "*rows tokens"]  # The depth in the tree.
    subtree_end: Int[Array | np.ndarray, "*rows tokens"]
    targets: Targets
    old_logprob: Floats | None = None  # None means the current weights, as in a step's first update.
    reference_logprob: Floats | None = None


def padding_rows(*shape: int) -> Rows:
    """To compile for."""
    zeros = np.zeros(shape, np.int32)
    return Rows(zeros, zeros, zeros, blank_targets(*shape))
