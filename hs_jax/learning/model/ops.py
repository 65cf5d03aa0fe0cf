"""The arithmetic that the decoder, the sampler and the trainer share."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hs_jax.learning.model.architecture import Architecture
from hs_jax.learning.model.matmul import linear, standing_in
from hs_jax.learning.model.remat import keepable

MASKED = -1e30  # Finite, so that a masked entry times a zero probability is 0 and not NaN.


def project(x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"]) -> Float[Array, "*batch outputs"]:
    return keepable(linear(_merge_rows(x), weight, x.dtype), "projection").reshape(*x.shape[:-1], -1)


def rms_norm(
    x: Float[Array, "*batch width"], scale: Float[Array, "width"], epsilon: float
) -> Float[Array, "*batch width"]:
    wide = _merge_rows(x).astype(jnp.float32)
    normalised = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    # The scale is rounded first, so that master weights and the sampler's copy give the same result.
    rounded = jax.lax.reduce_precision(jax.lax.stop_gradient(scale), jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)
    scaled = normalised.astype(x.dtype) * standing_in(rounded, scale.astype(jnp.float32))
    return scaled.astype(x.dtype).reshape(x.shape)


def _merge_rows(x: Array) -> Array:
    """Rows and tokens as one axis. Else a CPU transposes activations for a gradient, and sums ten times as slowly.

    An axis of heads stays apart, since a merged axis could not express its sharding.
    """
    return x.reshape(-1, *x.shape[2:]) if x.ndim > 2 else x


def rope_table(
    positions: Int[Array, "rows tokens"], architecture: Architecture
) -> Float[Array, "2 rows tokens 1 half"]:
    """The cosines and sines of each token's rotary angles."""
    exponents = np.arange(0, architecture.head_width, 2, dtype=np.float32) / architecture.head_width
    frequencies = 1 / (architecture.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    if scaling := architecture.rope_scaling:
        turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
        kept = np.clip((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1)
        frequencies = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    angles = positions[:, :, None, None].astype(jnp.float32) * frequencies
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def rotate(
    x: Float[Array, "rows tokens heads head_width"], table: Float[Array, "2 rows tokens 1 half"]
) -> Float[Array, "rows tokens heads head_width"]:
    cos, sin = table
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def policy_logits(
    hidden: Float[Array, "tokens width"],
    head: Float[Array, "vocabulary width"],
    temperature: Float[Array, "#tokens 1"] | float,
    valid_ids: int,
) -> Float[Array, "tokens vocabulary"]:
    """The one definition of the policy, for sampling and for training. Ids without a token are masked."""
    logits = linear(hidden, head, jnp.float32) / temperature
    if valid_ids >= head.shape[0]:
        return logits
    return jnp.where(jnp.arange(head.shape[0]) < valid_ids, logits, MASKED)
