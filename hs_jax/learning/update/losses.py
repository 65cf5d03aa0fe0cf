"""Per-token loss terms: one pure function for each equation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

PerToken = Float[Array, "*tokens"]


def clipped_policy_loss(
    logprob: PerToken, old_logprob: PerToken, advantage: PerToken, clip_low: float, clip_high: float
) -> tuple[PerToken, Bool[Array, "*tokens"]]:
    """-min(r A, clip(r, 1 - low, 1 + high) A) with r = exp(logprob - old_logprob), and where the clip binds.

    PPO (arXiv 1707.06347), with the separate bounds of DAPO (arXiv 2503.14476).
    """
    _check_shapes(logprob, old_logprob, advantage)
    ratio = jnp.exp(logprob - old_logprob)
    plain, clipped = ratio * advantage, jnp.clip(ratio, 1 - clip_low, 1 + clip_high) * advantage
    binds = clipped < plain
    return -jnp.where(binds, clipped, plain), binds


def truncated_importance_weight(
    old_logprob: PerToken, rollout_logprob: PerToken, cap: float
) -> tuple[PerToken, Bool[Array, "*tokens"]]:
    """min(exp(old_logprob - rollout_logprob), cap), without a gradient, and where the cap binds.

    Corrects for a sampler whose numerics or weights are not quite the trainer's (arXiv 2608.16798).
    """
    _check_shapes(old_logprob, rollout_logprob)
    weight = jax.lax.stop_gradient(jnp.exp(old_logprob - rollout_logprob))
    return jnp.minimum(weight, cap), weight > cap


def kl_estimate(logprob: PerToken, reference_logprob: PerToken) -> PerToken:
    """exp(d) - d - 1 with d = reference_logprob - logprob: GRPO's estimate of KL(policy || reference)."""
    _check_shapes(logprob, reference_logprob)
    difference = reference_logprob - logprob
    return jnp.expm1(difference) - difference


def clipped_value_loss(
    value: PerToken, old_value: PerToken, target: PerToken, clip: float
) -> tuple[PerToken, Bool[Array, "*tokens"]]:
    """max((V - R)^2, (clip(V, old - c, old + c) - R)^2) / 2, and where the clip binds."""
    _check_shapes(value, old_value, target)
    plain, clipped = (value - target) ** 2, (jnp.clip(value, old_value - clip, old_value + clip) - target) ** 2
    binds = clipped > plain
    return jnp.where(binds, clipped, plain) / 2, binds


def _check_shapes(*arrays: Array) -> None:
    # Broadcasting would give a loss that runs and is wrong.
    if len({array.shape for array in arrays}) > 1:
        raise ValueError(f"Per-token arrays must have one shape, not {[array.shape for array in arrays]}.")
