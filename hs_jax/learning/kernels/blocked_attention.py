"""Attention over a forest laid out depth first, in plain JAX.

Key k is visible to query q exactly when k <= q < subtree_end[k]. Each block of queries loops over only the
key blocks that it can see, forward and backward, and no array of tokens x tokens is ever built. The loops
have run-time lengths, which autodiff cannot reverse, so the backward pass is written out (as in
FlashAttention-2, arXiv 2307.08691).
"""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hs_jax.learning.kernels import online_softmax
from hs_jax.learning.model.matmul import einsum, transposed
from hs_jax.learning.model.remat import named

# The query heads that share a KV head are folded into the block, so each product is one batched matmul.
QueryBlocks = Float[Array, "blocks kv_heads group*block head_width"]
KeyBlocks = Float[Array, "blocks kv_heads block head_width"]
Ends = Int[Array, "blocks block"]


def blocked_attention(
    q: Float[Array, "tokens heads head_width"],
    k: Float[Array, "tokens kv_heads head_width"],
    v: Float[Array, "tokens kv_heads head_width"],
    subtree_end: Int[Array, "tokens"],
    block: int | None = None,
) -> Float[Array, "tokens heads head_width"]:
    tokens, kv_heads, width = k.shape
    block = block or math.gcd(tokens, 128 if tokens <= 1024 else 256)
    blocks = tokens // block

    def to_blocks(x: Array) -> Array:
        grouped = x.reshape(blocks, block, kv_heads, -1, width).transpose(0, 2, 3, 1, 4)
        return grouped.reshape(blocks, kv_heads, -1, width)

    out = _blocked_attention(to_blocks(q), to_blocks(k), to_blocks(v), subtree_end.reshape(blocks, block))
    return out.reshape(blocks, kv_heads, -1, block, width).transpose(0, 3, 1, 2, 4).reshape(q.shape)


def visible_blocks(ends: Ends) -> tuple[Int[Array, "blocks blocks"], Int[Array, "blocks"]]:
    """For each block of queries: the key blocks that it can see, listed first, and how many they are."""
    blocks, block = ends.shape
    index = jnp.arange(blocks)
    seen = (index[None, :] <= index[:, None]) & (ends.max(axis=1)[None, :] > block * index[:, None])
    return jnp.argsort(~seen, axis=1, stable=True), seen.sum(axis=1)


def _visibility(ends: Ends, i: Array, j: Array, folded: int) -> Bool[Array, "group*block block"]:
    block = ends.shape[1]
    query = (i * block + jnp.arange(folded) % block)[:, None]
    return (j * block + jnp.arange(block) <= query) & (query < ends[j])


@jax.custom_vjp
def _blocked_attention(q: QueryBlocks, k: KeyBlocks, v: KeyBlocks, ends: Ends) -> QueryBlocks:
    return _forward(q, k, v, ends)[0]


def _forward(q: QueryBlocks, k: KeyBlocks, v: KeyBlocks, ends: Ends) -> tuple[QueryBlocks, tuple[Array, ...]]:
    def attend(inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        i, queries, listed, count = inputs

        def absorb(n: Array, running: online_softmax.Running) -> online_softmax.Running:
            j = listed[n]
            return online_softmax.absorb(running, queries, k[j], v[j], _visibility(ends, i, j, q.shape[2]))

        running = jax.lax.fori_loop(0, count, absorb, online_softmax.start(queries))
        return running.output, running.logsumexp

    # Blocks are stacked in float32, since a CPU would convert the whole stack for each block of bfloat16.
    out, logsumexp = jax.lax.map(attend, (jnp.arange(len(q)), q, *visible_blocks(ends)))
    out, logsumexp = named(out.astype(q.dtype), "attention"), named(logsumexp, "attention")
    return out, (q, k, v, ends, out, logsumexp)


def _backward(saved: tuple[Array, ...], d_out: QueryBlocks) -> tuple[QueryBlocks, KeyBlocks, KeyBlocks, None]:
    q, k, v, ends, out, logsumexp = saved
    product = functools.partial(einsum, dtype=jnp.float32)
    expected = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1, keepdims=True)

    def attend(d_kv: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        i, queries, d_queries_out, normaliser, mean, listed, count = inputs
        queries_t, d_queries_out_t = transposed(queries), transposed(d_queries_out)

        def absorb(n: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (d_q, d_k, d_v), j = sums, listed[n]
            weights = jnp.exp(online_softmax.scores(queries, k[j], _visibility(ends, i, j, q.shape[2])) - normaliser)
            d_weights = product("hqd,hkd->hqk", d_queries_out, v[j])
            d_scores = (weights * (d_weights - mean) * q.shape[-1] ** -0.5).astype(q.dtype)
            return (
                d_q + product("hqk,hkd->hqd", d_scores, k[j]),
                _add_to_block(d_k, j, product("hdq,hqk->hdk", queries_t, d_scores)),
                _add_to_block(d_v, j, product("hdq,hqk->hdk", d_queries_out_t, weights.astype(q.dtype))),
            )

        d_q, d_k, d_v = jax.lax.fori_loop(0, count, absorb, (jnp.zeros(queries.shape, jnp.float32), *d_kv))
        return (d_k, d_v), d_q

    zeros = jnp.zeros(k.mT.shape, jnp.float32)  # Transposed, so that no block of scores has to be.
    blocks = (jnp.arange(len(q)), q, d_out, logsumexp, expected, *visible_blocks(ends))
    (d_k, d_v), d_q = jax.lax.scan(attend, (zeros, zeros), blocks)
    return d_q.astype(q.dtype), d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), None


def _add_to_block(blocks: KeyBlocks, index: Array, addend: Array) -> KeyBlocks:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[index] + addend, index, axis=0)


_blocked_attention.defvjp(_forward, _backward)
