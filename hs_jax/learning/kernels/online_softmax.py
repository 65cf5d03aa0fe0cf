"""Softmax attention, one block of keys at a time (Milakov and Gimelshein, arXiv 1805.02867)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hs_jax.learning.model.matmul import einsum
from hs_jax.learning.model.ops import MASKED

Queries = Float[Array, "*batch queries head_width"]
Keys = Float[Array, "*batch keys head_width"]
Visible = Bool[Array, "*#batch queries keys"]


class Running(NamedTuple):
    """Attention over the keys seen so far, with weights scaled by exp(-peak)."""

    peak: Float[Array, "*batch queries 1"]
    total: Float[Array, "*batch queries 1"]
    weighted_values: Queries

    @property
    def output(self) -> Queries:
        return self.weighted_values / self.total

    @property
    def logsumexp(self) -> Float[Array, "*batch queries 1"]:
        return self.peak + jnp.log(self.total)


def start(q: Queries) -> Running:
    column = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    return Running(column + MASKED, column, jnp.zeros(q.shape, jnp.float32))


def scores(q: Queries, k: Keys, visible: Visible) -> Float[Array, "*batch queries keys"]:
    return jnp.where(visible, einsum("...qd,...kd->...qk", q, k, dtype=jnp.float32) * q.shape[-1] ** -0.5, MASKED)


def absorb(running: Running, q: Queries, k: Keys, v: Keys, visible: Visible) -> Running:
    """What a query gathers before its first visible key is rescaled to exactly 0 when that key comes."""
    block = scores(q, k, visible)
    peak = jnp.maximum(running.peak, block.max(axis=-1, keepdims=True))
    weights, rescale = jnp.exp(block - peak), jnp.exp(running.peak - peak)
    gathered = einsum("...qk,...kd->...qd", weights.astype(v.dtype), v, dtype=jnp.float32)
    total = running.total * rescale + weights.sum(axis=-1, keepdims=True)
    return Running(peak, total, running.weighted_values * rescale + gathered)
