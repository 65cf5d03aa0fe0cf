"""The objectives. Each gives one micro-batch's share of a token mean over the whole batch, so shares add up."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hs_jax.core.settings import LossSettings
from hs_jax.learning.update.forward import Scores, Values
from hs_jax.learning.update.losses import (
    clipped_policy_loss,
    clipped_value_loss,
    kl_estimate,
    truncated_importance_weight,
)
from hs_jax.learning.update.rows import Rows


class TokenStats(NamedTuple):
    loss: Float[Array, "rows targets"]
    logprob: Float[Array, "rows targets"]
    entropy: Float[Array, "rows targets"]
    kl: Float[Array, "rows targets"]
    clipped: Bool[Array, "rows targets"]
    capped: Bool[Array, "rows targets"]
    rerouted: Int[Array, "2"] | None = None  # As in `Scores`.


class ValueStats(NamedTuple):
    loss: Float[Array, "rows targets"]
    clipped: Bool[Array, "rows targets"]


# From scores or values, their rows and the denominator, to the loss and its statistics.
Objective = Callable[[Any, Rows, Float[Array, ""]], tuple[Float[Array, ""], TokenStats | ValueStats]]


def sft_objective(scores: Scores, rows: Rows, denominator: Float[Array, ""]) -> tuple[Float[Array, ""], TokenStats]:
    """Cross-entropy."""
    loss = -scores.logprob * rows.targets.weight / denominator
    never = jnp.zeros(loss.shape, bool)
    return loss.sum(), TokenStats(loss, scores.logprob, scores.entropy, jnp.zeros_like(loss), never, never)


def value_objective(
    values: Values, rows: Rows, denominator: Float[Array, ""], clip: float
) -> tuple[Float[Array, ""], ValueStats]:
    targets = jax.tree.map(jnp.asarray, rows.targets)
    loss, clipped = clipped_value_loss(values, targets.old_value, targets.value_target, clip)
    loss = loss * targets.weight / denominator
    return loss.sum(), ValueStats(loss, clipped)


def policy_objective(
    scores: Scores, rows: Rows, denominator: Float[Array, ""], settings: LossSettings
) -> tuple[Float[Array, ""], TokenStats]:
    """GRPO's and PPO's, which differ only in their advantages."""
    targets = jax.tree.map(jnp.asarray, rows.targets)
    old = jax.lax.stop_gradient(scores.logprob) if rows.old_logprob is None else jnp.asarray(rows.old_logprob)
    loss, clipped = clipped_policy_loss(scores.logprob, old, targets.advantage, settings.clip_low, settings.clip_high)
    correction, capped = truncated_importance_weight(old, targets.rollout_logprob, settings.importance_cap)
    loss = correction * loss

    kl = jnp.zeros_like(loss)
    if settings.kl:
        if rows.reference_logprob is None:
            raise ValueError("A KL term needs rows with reference log-probabilities.")
        kl = kl_estimate(scores.logprob, jnp.asarray(rows.reference_logprob))
        loss += settings.kl * kl
    if settings.entropy:
        loss -= settings.entropy * scores.entropy

    loss = loss * targets.weight / denominator
    return loss.sum(), TokenStats(loss, scores.logprob, scores.entropy, kl, clipped, capped, scores.rerouted)
