"""Targets' log-probabilities and entropies on one device. Logits exist for one chunk at a time, also backward.

The backward pass is written out, so that each chunk adds to the head's gradient where it lies. Autodiff would give each
a gradient and a copy of the head of its own, and a GPU would spend longer on moving those than on the matmuls.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hs_jax.learning.model.decoder import Table

Column = Float[Array, "*chunks targets"]
States = Float[Array, "*chunks targets width"]
LogitsOf = Callable[[States, Table], Float[Array, "targets vocabulary"]]


class Chunk(NamedTuple):
    """Or a stack of them."""

    states: States
    token: Int[Array, "*chunks targets"]
    real: Bool[Array, "*chunks targets"]


class _Softmax(NamedTuple):
    """All 0 for padding."""

    logprob: Column
    entropy: Column
    peak: Column
    log_total: Column  # Of the exponentials, once the peak is taken off.


def score_targets(
    logits_of: LogitsOf, targets: Chunk, rounded: Table, master: Table, longest_chunk: int
) -> tuple[Column, Column]:
    """`rounded` is the head that is read, and `master` gets its gradient. Chunks of padding are skipped."""
    count = len(targets.token)
    chunk = min(count, longest_chunk)

    def in_chunks(x: Array) -> Array:
        return jnp.pad(x, [(0, -count % chunk), *[(0, 0)] * (x.ndim - 1)]).reshape(-1, chunk, *x.shape[1:])

    heads = jax.lax.stop_gradient(rounded), master.astype(jnp.float32)
    logprob, entropy = _scores(logits_of, jax.tree.map(in_chunks, targets), *heads)
    return logprob.ravel()[:count], entropy.ravel()[:count]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores(logits_of: LogitsOf, chunks: Chunk, rounded: Table, master: Table) -> tuple[Column, Column]:
    return _forward(logits_of, chunks, rounded, master)[0]


def _forward(
    logits_of: LogitsOf, chunks: Chunk, rounded: Table, _: Table
) -> tuple[tuple[Column, Column], tuple[Chunk, Table, _Softmax]]:
    def score(chunk: Chunk) -> _Softmax:
        logits = logits_of(chunk.states, rounded)
        peak = logits.max(axis=-1)
        shifted = logits - peak[:, None]
        weights = jnp.exp(shifted)
        total, chosen = weights.sum(axis=-1), jnp.take_along_axis(shifted, chunk.token[:, None], axis=-1)[:, 0]
        log_total = jnp.log(total)
        found = (chosen - log_total, log_total - (weights * shifted).sum(axis=-1) / total, peak, log_total)
        return _Softmax(*(jnp.where(chunk.real, x, 0) for x in found))

    def skip(chunk: Chunk) -> _Softmax:
        return _Softmax(*jnp.zeros((len(_Softmax._fields), len(chunk.token))))

    softmax = jax.lax.map(lambda chunk: jax.lax.cond(chunk.real.any(), score, skip, chunk), chunks)
    return (softmax.logprob, softmax.entropy), (chunks, rounded, softmax)


def _backward(
    logits_of: LogitsOf, saved: tuple[Chunk, Table, _Softmax], d_scores: tuple[Column, Column]
) -> tuple[Chunk, None, Table]:
    """By a logit, log p(token) has the slope [it is the token's] - p, and the entropy H has -p (log p + H)."""
    chunks, rounded, softmax = saved

    def add(d_head: Table, chunk: Chunk, *columns: Column) -> tuple[Table, States]:
        d_logprob, d_entropy, entropy, peak, log_total = (column[:, None] for column in columns)
        logits, pull_back = jax.vjp(logits_of, chunk.states, rounded.astype(jnp.float32))
        logprobs, is_token = logits - peak - log_total, jnp.arange(len(rounded)) == chunk.token[:, None]
        d_logits = d_logprob * is_token - jnp.exp(logprobs) * (d_logprob + d_entropy * (logprobs + entropy))
        d_states, more = pull_back(jnp.where(chunk.real[:, None], d_logits, 0))
        return d_head + more, d_states

    def skip(d_head: Table, chunk: Chunk, *_: Column) -> tuple[Table, States]:
        return d_head, jnp.zeros_like(chunk.states)

    d_head, d_states = jax.lax.scan(
        lambda d_head, parts: jax.lax.cond(parts[0].real.any(), add, skip, d_head, *parts),
        jnp.zeros(rounded.shape, jnp.float32),
        (chunks, *d_scores, softmax.entropy, softmax.peak, softmax.log_total),
    )
    return Chunk._make([d_states, None, None]), None, d_head


_scores.defvjp(_forward, _backward)
