"""Tree attention as Pallas kernels for NVIDIA GPUs, forward and backward (FlashAttention-2, arXiv 2307.08691).

A program owns one block of one head: of queries for the output and dQ, and of keys for dK and dV. It alone writes that
block's results, so there are no atomics and every run gives the same bits. It loops over a list of the blocks on the
other side that it sees in whole, which need no mask, and then over those that it sees in part. The rest are never read.

Exponentials and logarithms are to base 2, for which a GPU has an instruction.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

from hs_jax.learning.kernels.gpu_blocks import Ref, dot, side_for
from hs_jax.learning.kernels.gpu_tiles import AttentionTile, AttentionTiles, attention_tiles
from hs_jax.learning.model.ops import MASKED

Queries = Float[Array, "tokens heads head_width"]
Keys = Float[Array, "tokens kv_heads head_width"]
Ends = Int[Array, "tokens"]
Sums = TypeVar("Sums")

_WHOLE, _PART, _HIDDEN = range(3)  # How much of a block of keys a block of queries sees.
_LOG2_E = math.log2(math.e)


class _Options(NamedTuple):
    tiles: AttentionTiles
    scale: float
    interpret: bool


def gpu_attention(
    q: Queries, k: Keys, v: Keys, subtree_end: Ends, *, tiles: AttentionTiles | None = None, interpret: bool = False
) -> Queries:
    tokens, _, width = q.shape
    tiles = tiles or attention_tiles(q.dtype, width)
    spare = -tokens % max(max(tile.own, tile.step) for tile in tiles)
    padded = (jnp.pad(x.astype(q.dtype), [(0, spare), (0, 0), (0, side_for(width) - width)]) for x in (q, k, v))
    ends = jnp.append(subtree_end, tokens + 1 + jnp.arange(spare))  # A spare token sees only itself.
    return _attention(_Options(tiles, width**-0.5, interpret), *padded, ends)[:tokens, :, :width]


def _sight(ends: Ends, queries: int, keys: int) -> Int[Array, "query_blocks key_blocks"]:
    """For blocks of so many queries and keys."""
    query, key, reach = (
        jnp.arange(0, len(ends), queries)[:, None],
        jnp.arange(0, len(ends), keys),
        ends.reshape(-1, keys),
    )
    whole = (key + keys - 1 <= query) & (query + queries <= reach.min(axis=1))
    part = (key < query + queries) & (query < reach.max(axis=1))
    return jnp.where(whole, _WHOLE, jnp.where(part, _PART, _HIDDEN))


class _Visits(NamedTuple):
    """For each block that a program owns: the other side's blocks, and where the whole and the partly seen ones end."""

    blocks: Int[Array, "own other"]
    whole: Int[Array, "own"]
    seen: Int[Array, "own"]

    @classmethod
    def of(cls, sight: Int[Array, "own other"]) -> "_Visits":
        return cls(jnp.argsort(sight, axis=1), (sight == _WHOLE).sum(axis=1), (sight != _HIDDEN).sum(axis=1))


def _fold(visits: _Visits, own: Array, size: int, add: Callable[[pl.Slice, Sums, bool], Sums], sums: Sums) -> Sums:
    """Calls `add` with the tokens of each block that `own` visits, and with whether they need a mask."""

    def step(masked: bool, n: Array, sums: Sums) -> Sums:
        return add(_block(visits.blocks[own, n], size), sums, masked)

    whole = visits.whole[own]
    sums = jax.lax.fori_loop(0, whole, functools.partial(step, False), sums)
    return jax.lax.fori_loop(whole, visits.seen[own], functools.partial(step, True), sums)


def _block(index: Array, size: int) -> pl.Slice:
    return pl.Slice(index * size, size)


def _visible(ends: Ref, queries: pl.Slice, keys: pl.Slice, *, query_axis: int) -> Bool[Array, "rows columns"]:
    query = jnp.expand_dims(queries.start + jnp.arange(queries.size), 1 - query_axis)
    key, end = (jnp.expand_dims(x, query_axis) for x in (keys.start + jnp.arange(keys.size), ends[keys]))
    return (key <= query) & (query < end)


def _own_queries(q: Ref, k: Ref) -> tuple[Array, Array, Array]:
    """A program's block, head and KV head. The last blocks see the most, so they start first."""
    head = pl.program_id(0)
    return pl.num_programs(1) - 1 - pl.program_id(1), head, jax.lax.div(head, q.shape[1] // k.shape[1])


def _forward_kernel(tile: AttentionTile, scale: float, visits: _Visits, inputs: Sequence[Ref], *outputs: Ref) -> None:
    (q, k, v, ends), (out, logsumexp) = inputs, outputs
    own, head, kv_head = _own_queries(q, k)
    queries = _block(own, tile.own)
    own_q = q[queries, head]

    def add(keys: pl.Slice, sums: tuple[Array, Array, Array], masked: bool) -> tuple[Array, Array, Array]:
        peak, total, weighted_values = sums
        products = dot(own_q, k[keys, kv_head].T)
        if masked:
            products = jnp.where(_visible(ends, queries, keys, query_axis=0), products, -jnp.inf)
        new_peak = jnp.maximum(peak, products.max(axis=1) * (scale * _LOG2_E))
        weights, rescale = jnp.exp2(products * (scale * _LOG2_E) - new_peak[:, None]), jnp.exp2(peak - new_peak)
        weighted_values = weighted_values * rescale[:, None] + dot(weights.astype(v.dtype), v[keys, kv_head])
        return new_peak, total * rescale + weights.sum(axis=1), weighted_values

    # The first peak is finite, since a query may see nothing of its first block and -inf less -inf is NaN.
    start = jnp.full(tile.own, MASKED, jnp.float32), jnp.zeros(tile.own), jnp.zeros(own_q.shape)
    peak, total, weighted_values = _fold(visits, own, tile.step, add, start)
    out[queries, head] = (weighted_values / total[:, None]).astype(out.dtype)
    logsumexp[head, queries] = peak + jnp.log2(total)


def _dq_kernel(tile: AttentionTile, scale: float, visits: _Visits, inputs: Sequence[Ref], d_q: Ref) -> None:
    q, k, v, ends, d_out, logsumexp, expected = inputs
    own, head, kv_head = _own_queries(q, k)
    queries = _block(own, tile.own)
    own_q, own_d_out = q[queries, head], d_out[queries, head]
    normaliser, mean = logsumexp[head, queries][:, None], expected[head, queries][:, None]

    def add(keys: pl.Slice, d_q_sum: Array, masked: bool) -> Array:
        their_k = k[keys, kv_head]
        weights = jnp.exp2(dot(own_q, their_k.T) * (scale * _LOG2_E) - normaliser)
        if masked:
            weights = jnp.where(_visible(ends, queries, keys, query_axis=0), weights, 0)
        d_scores = weights * (dot(own_d_out, v[keys, kv_head].T) - mean)
        return d_q_sum + dot(d_scores.astype(k.dtype), their_k)

    d_q[queries, head] = (_fold(visits, own, tile.step, add, jnp.zeros(own_q.shape)) * scale).astype(d_q.dtype)


def _dkv_kernel(tile: AttentionTile, scale: float, visits: _Visits, inputs: Sequence[Ref], *outputs: Ref) -> None:
    """Scores are held as [keys, queries], so that no block of them has to be transposed."""
    (q, k, v, ends, d_out, logsumexp, expected), (d_k, d_v) = inputs, outputs
    kv_head, own, group = pl.program_id(0), pl.program_id(1), q.shape[1] // k.shape[1]
    keys = _block(own, tile.own)
    own_k, own_v = k[keys, kv_head], v[keys, kv_head]

    def add(head: Array, queries: pl.Slice, sums: tuple[Array, Array], masked: bool) -> tuple[Array, Array]:
        their_q, their_d_out = q[queries, head], d_out[queries, head]
        weights = jnp.exp2(dot(own_k, their_q.T) * (scale * _LOG2_E) - logsumexp[head, queries][None])
        if masked:
            weights = jnp.where(_visible(ends, queries, keys, query_axis=1), weights, 0)
        d_v_sum = sums[1] + dot(weights.astype(q.dtype), their_d_out)
        d_scores = weights * (dot(own_v, their_d_out.T) - expected[head, queries][None])
        return sums[0] + dot(d_scores.astype(q.dtype), their_q), d_v_sum

    def add_head(n: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        return _fold(visits, own, tile.step, functools.partial(add, kv_head * group + n), sums)

    d_k_sum, d_v_sum = jax.lax.fori_loop(0, group, add_head, (jnp.zeros(own_k.shape), jnp.zeros(own_v.shape)))
    d_k[keys, kv_head] = (d_k_sum * scale).astype(d_k.dtype)
    d_v[keys, kv_head] = d_v_sum.astype(d_v.dtype)


def _launch(
    name: str,
    kernel: Callable[..., None],
    options: _Options,
    sight: Int[Array, "own other"],
    inputs: Sequence[Array],
    outputs: Sequence[Array | jax.ShapeDtypeStruct],
) -> list[Array]:
    """One program for each head and block of the first of `outputs`, which lend only their shape and type."""
    tile = getattr(options.tiles, name)
    return pl.pallas_call(
        functools.partial(kernel, tile, options.scale),
        out_shape=[jax.ShapeDtypeStruct(like.shape, like.dtype) for like in outputs],
        grid=(outputs[0].shape[1], len(sight)),
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        name=f"tree_attention_{name}",
        interpret=options.interpret,
    )(_Visits.of(sight), inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(options: _Options, q: Queries, k: Keys, v: Keys, ends: Ends) -> Queries:
    return _forward(options, q, k, v, ends)[0]


def _forward(options: _Options, q: Queries, k: Keys, v: Keys, ends: Ends) -> tuple[Queries, tuple[Array, ...]]:
    (tokens, heads, _), tile = q.shape, options.tiles.forward
    outputs = (q, jax.ShapeDtypeStruct((heads, tokens), jnp.float32))
    results = _launch("forward", _forward_kernel, options, _sight(ends, tile.own, tile.step), (q, k, v, ends), outputs)
    out, logsumexp = (checkpoint_name(result, "attention") for result in results)
    return out, (q, k, v, ends, out, logsumexp)


def _backward(options: _Options, saved: tuple[Array, ...], d_out: Queries) -> tuple[Queries, Keys, Keys, None]:
    (q, k, v, ends, out, logsumexp), (_, dq, dkv) = saved, options.tiles
    expected = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1).T
    inputs = (q, k, v, ends, d_out, logsumexp, expected)
    (d_q,) = _launch("dq", _dq_kernel, options, _sight(ends, dq.own, dq.step), inputs, [q])
    d_k, d_v = _launch("dkv", _dkv_kernel, options, _sight(ends, dkv.step, dkv.own).T, inputs, [k, v])
    return d_q, d_k, d_v, None


_attention.defvjp(_forward, _backward)
