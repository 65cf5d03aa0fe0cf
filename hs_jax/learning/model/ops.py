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


def rounded_to(dtype: jnp.dtype, weight: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """In float32, but with the value of the sampler's copy, so that master weights give the same result as that."""
    rounded = jax.lax.reduce_precision(jax.lax.stop_gradient(weight), jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    return standing_in(rounded, weight.astype(jnp.float32))


def rms_norm(
    x: Float[Array, "*batch width"], weight: Float[Array, "width"], epsilon: float, offset: int = 0
) -> Float[Array, "*batch width"]:
    wide = _merge_rows(x).astype(jnp.float32)
    normalised = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    scale = rounded_to(x.dtype, weight)
    scaled = normalised * (offset + scale) if offset else normalised.astype(x.dtype) * scale  # Each as transformers.
    return scaled.astype(x.dtype).reshape(x.shape)


def add_bias(x: Float[Array, "*batch width"], bias: Float[Array, "width"]) -> Float[Array, "*batch width"]:
    return (_merge_rows(x) + rounded_to(x.dtype, bias)).astype(x.dtype).reshape(x.shape)


def _merge_rows(x: Array) -> Array:
    """Rows and tokens as one axis. Else a CPU transposes activations for a gradient, and sums ten times as slowly.

    An axis of heads stays apart, since a merged axis could not express its sharding.
    """
    return x.reshape(-1, *x.shape[2:]) if x.ndim > 2 else x


def rope_table(
    positions: Int[Array, "rows tokens *axes"], architecture: Architecture
) -> Float[Array, "2 rows tokens 1 half"]:
    """The cosines and sines of each token's rotary angles. Among images, a token has a time, a row and a column."""
    rotated = int(architecture.head_width * architecture.rotated_share)
    exponents = np.arange(0, rotated, 2, dtype=np.float32) / rotated
    frequencies = 1 / (architecture.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    if scaling := architecture.rope_scaling:
        turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
        kept = np.clip((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1)
        frequencies = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    axis = np.zeros(len(frequencies), int)  # The angles take the three in turn, for as long as each has some left.
    for number, count in enumerate(architecture.rope_sections[1:], start=1):
        axis[number : 3 * count : 3] = number
    own = positions[:, :, None, axis] if positions.ndim == 3 else positions[:, :, None, None]
    angles = own.astype(jnp.float32) * frequencies
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def rotate(
    x: Float[Array, "rows tokens heads head_width"], table: Float[Array, "2 rows tokens 1 half"]
) -> Float[Array, "rows tokens heads head_width"]:
    """The start of each head, as far as the table reaches."""
    (cos, sin), half = table, table.shape[-1]
    first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)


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
