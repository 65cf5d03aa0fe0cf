"""Tree attention as Pallas TPU kernels, forward and backward (FlashAttention-2, arXiv 2307.08691).

The grid runs over a list of the (query block, key block) pairs in which anything is visible. The list and its length
are run-time values, so an empty block costs no arithmetic, no copy and no grid step. A kernel sums over a run of
pairs that share a block, and every run begins with its pair on the diagonal.

Scores are held as [keys, queries]. Whatever there is one of per query then lies along the lanes, where it needs no
padding, and the softmax sums over sublanes. One step serves all the query heads of a KV head.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from hs_jax.learning.model.ops import MASKED

Queries = Float[Array, "kv_heads group tokens head_width"]
Keys = Float[Array, "kv_heads tokens head_width"]
Ends = Int[Array, "1 tokens"]
Ref = Any  # A kernel's window on one block of an array.
Interpret = bool | pltpu.InterpretParams  # True runs on a CPU; the parameters also simulate a TPU's memory and cores.

_LANES = 128
_LARGEST_BLOCK = 512
_QUERY_BLOCK_BYTES = 2**20  # Leaves room for every buffer in the 16 MiB of VMEM that a kernel gets by default.


def tpu_attention(
    q: Float[Array, "tokens heads head_width"],
    k: Float[Array, "tokens kv_heads head_width"],
    v: Float[Array, "tokens kv_heads head_width"],
    subtree_end: Int[Array, "tokens"],
    *,
    block: int | None = None,
    interpret: Interpret = False,
) -> Float[Array, "tokens heads head_width"]:
    if k.shape[1] % 2 and q.shape[1] % 2 == 0:  # The two cores of a v5p share out the KV heads, so make them even.
        k, v = (jnp.repeat(x, 2, axis=1) for x in (k, v))
    tokens, kv_heads, width = k.shape
    queries = q.reshape(tokens, kv_heads, -1, width).transpose(1, 2, 0, 3)
    block = block or _choose_block(queries)
    if block % _LANES or tokens % block:
        raise ValueError(f"The block ({block}) must be a multiple of {_LANES} that divides the row ({tokens} tokens).")
    keys, values = (x.astype(q.dtype).swapaxes(0, 1) for x in (k, v))
    out = _attention(block, interpret, queries, keys, values, subtree_end[None])
    return out.transpose(2, 0, 1, 3).reshape(q.shape)


def _choose_block(q: Queries) -> int:
    _, group, tokens, width = q.shape
    block = math.gcd(tokens, _LARGEST_BLOCK)
    while block > _LANES and group * block * max(width, _LANES) * q.dtype.itemsize > _QUERY_BLOCK_BYTES:
        block //= 2
    return block


class _Schedule(NamedTuple):
    """The pairs to visit, in order. Both indices share a word, so that 700 blocks fit in 1 MiB of scalar memory."""

    pairs: Int[Array, "capacity"]
    steps: Int[Array, ""]


def _schedule(ends: Ends, block: int, *, by_query: bool) -> _Schedule:
    """Runs that share a query block, or else a key block. A spare diagonal pair follows the last run, to end it."""
    reach = ends.reshape(-1, block).max(axis=1)
    blocks = len(reach)
    index = jnp.arange(blocks)
    seen = (index[None, :] <= index[:, None]) & (block * index[:, None] < reach[None, :])
    capacity = blocks * (blocks + 1) // 2 + 1
    if by_query:  # Backwards, which puts the diagonal first.
        query, key = (blocks - 1 - found for found in jnp.nonzero(seen[::-1, ::-1], size=capacity))
    else:
        key, query = jnp.nonzero(seen.T, size=capacity)
    return _Schedule((query << 16 | key).astype(jnp.int32), seen.sum(dtype=jnp.int32))


def _query_block(pair: Array) -> Array:
    return pair >> 16


def _key_block(pair: Array) -> Array:
    return pair & 0xFFFF


def _on_diagonal(pair: Array) -> Array:
    return _query_block(pair) == _key_block(pair)


def _when_run_begins(pairs: Ref) -> Callable[[Callable[[], None]], None]:
    return pl.when(_on_diagonal(pairs[pl.program_id(1)]))


def _when_run_ends(pairs: Ref) -> Callable[[Callable[[], None]], None]:
    return pl.when(_on_diagonal(pairs[pl.program_id(1) + 1]))


def _dot(a: Array, b: Array, *, transpose_b: bool = False) -> Array:
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    contracted = ((1,), (1 if transpose_b else 0,))
    return jax.lax.dot_general(a, b, (contracted, ((), ())), precision, preferred_element_type=jnp.float32)


def _visibility(pairs: Ref, ends: Ref) -> Bool[Array, "keys queries"]:
    pair, block = pairs[pl.program_id(1)], ends.shape[1]
    key = _key_block(pair) * block + jax.lax.broadcasted_iota(jnp.int32, (block, block), 0)
    query = _query_block(pair) * block + jax.lax.broadcasted_iota(jnp.int32, (block, block), 1)
    return (key <= query) & (query < ends[...].T)


def _scores(q: Array, k: Array, visible: Array) -> Float[Array, "keys queries"]:
    return jnp.where(visible, _dot(k, q, transpose_b=True) * q.shape[-1] ** -0.5, MASKED)


def _forward_kernel(pairs: Ref, inputs: Sequence[Ref], outputs: Sequence[Ref], sums: Sequence[Ref]) -> None:
    (q, k, v, ends), (out, logsumexp), (peak, total, weighted_values) = inputs, outputs, sums
    heads = range(q.shape[0])

    @_when_run_begins(pairs)
    def start() -> None:
        peak[...] = jnp.full(peak.shape, MASKED, jnp.float32)
        _clear(total, weighted_values)

    visible, values = _visibility(pairs, ends), v[...].T
    for head in heads:
        scores = _scores(q[head], k[...], visible)
        new_peak = jnp.maximum(peak[head], scores.max(axis=0, keepdims=True))
        weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak[head] - new_peak)
        peak[head] = new_peak
        total[head] = total[head] * rescale + weights.sum(axis=0, keepdims=True)
        weighted_values[head] = weighted_values[head] * rescale + _dot(values, weights.astype(v.dtype))

    @_when_run_ends(pairs)
    def finish() -> None:
        for head in heads:
            out[head] = (weighted_values[head] / total[head]).T.astype(out.dtype)
            logsumexp[head] = peak[head] + jnp.log(total[head])


def _weights_and_d_scores(inputs: Sequence[Ref], head: int, visible: Array) -> tuple[Array, Array]:
    """Both [keys, queries]. The gradient still lacks the scale, which is cheaper to apply to its sums."""
    q, k, v, _, d_out, logsumexp, expected = inputs
    weights = jnp.exp(_scores(q[head], k[...], visible) - logsumexp[head])
    d_scores = weights * (_dot(v[...], d_out[head], transpose_b=True) - expected[head])
    return weights.astype(q.dtype), d_scores.astype(q.dtype)


def _dq_kernel(pairs: Ref, inputs: Sequence[Ref], outputs: Sequence[Ref], sums: Sequence[Ref]) -> None:
    (q, k, _, ends, *_), (d_q,), (d_q_sum,) = inputs, outputs, sums
    heads = range(q.shape[0])

    @_when_run_begins(pairs)
    def start() -> None:
        _clear(d_q_sum)

    visible, keys = _visibility(pairs, ends), k[...].T
    for head in heads:
        _, d_scores = _weights_and_d_scores(inputs, head, visible)
        d_q_sum[head] += _dot(keys, d_scores)

    @_when_run_ends(pairs)
    def finish() -> None:
        for head in heads:
            d_q[head] = (d_q_sum[head] * q.shape[-1] ** -0.5).T.astype(d_q.dtype)


def _dkv_kernel(pairs: Ref, inputs: Sequence[Ref], outputs: Sequence[Ref], sums: Sequence[Ref]) -> None:
    (q, _, _, ends, d_out, *_), (d_k, d_v), (d_k_sum, d_v_sum) = inputs, outputs, sums

    @_when_run_begins(pairs)
    def start() -> None:
        _clear(d_k_sum, d_v_sum)

    visible = _visibility(pairs, ends)
    for head in range(q.shape[0]):
        weights, d_scores = _weights_and_d_scores(inputs, head, visible)
        d_k_sum[...] += _dot(d_scores, q[head])
        d_v_sum[...] += _dot(weights, d_out[head])

    @_when_run_ends(pairs)
    def finish() -> None:
        d_k[...] = (d_k_sum[...] * q.shape[-1] ** -0.5).astype(d_k.dtype)
        d_v[...] = d_v_sum[...].astype(d_v.dtype)


def _clear(*sums: Ref) -> None:
    for ref in sums:
        ref[...] = jnp.zeros(ref.shape, ref.dtype)


class _Windows(NamedTuple):
    """Which block of each kind of array a grid step works on."""

    queries: pl.BlockSpec
    keys: pl.BlockSpec
    ends: pl.BlockSpec
    per_query: pl.BlockSpec


def _windows(q: Queries, block: int) -> _Windows:
    _, group, _, width = q.shape
    return _Windows(
        pl.BlockSpec((None, group, block, width), lambda head, step, pairs: (head, 0, _query_block(pairs[step]), 0)),
        pl.BlockSpec((None, block, width), lambda head, step, pairs: (head, _key_block(pairs[step]), 0)),
        pl.BlockSpec((1, block), lambda head, step, pairs: (0, _key_block(pairs[step]))),
        pl.BlockSpec((None, group, 1, block), lambda head, step, pairs: (head, 0, 0, _query_block(pairs[step]))),
    )


def _launch(
    name: str,
    kernel: Callable[..., None],
    schedule: _Schedule,
    inputs: Sequence[tuple[Array, pl.BlockSpec]],
    outputs: Sequence[tuple[Array | jax.ShapeDtypeStruct, pl.BlockSpec]],
    sums: Sequence[tuple[int, ...]],
    interpret: Interpret,
) -> list[Array]:
    """`outputs` lend only their shape and type. `sums` are the shapes of float32 buffers that outlive a step."""
    arrays = [array for array, _ in inputs]

    def step(pairs: Ref, input_refs: Sequence[Ref], *refs: Ref) -> None:
        kernel(pairs, input_refs, refs[: len(outputs)], refs[len(outputs) :])

    return pl.pallas_call(
        step,
        out_shape=[jax.ShapeDtypeStruct(like.shape, like.dtype) for like, _ in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(len(arrays[0]), schedule.steps),
            in_specs=[[window for _, window in inputs]],
            out_specs=[window for _, window in outputs],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in sums],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name=f"tree_attention_{name}",
        interpret=interpret,
    )(schedule.pairs, arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(block: int, interpret: Interpret, q: Queries, k: Keys, v: Keys, ends: Ends) -> Queries:
    return _forward(block, interpret, q, k, v, ends)[0]


def _forward(
    block: int, interpret: Interpret, q: Queries, k: Keys, v: Keys, ends: Ends
) -> tuple[Queries, tuple[Array, ...]]:
    kv_heads, group, tokens, width = q.shape
    at = _windows(q, block)
    inputs = [(q, at.queries), (k, at.keys), (v, at.keys), (ends, at.ends)]
    per_query = jax.ShapeDtypeStruct((kv_heads, group, 1, tokens), jnp.float32)
    results = _launch(
        "forward",
        _forward_kernel,
        _schedule(ends, block, by_query=True),
        inputs,
        outputs=[(q, at.queries), (per_query, at.per_query)],
        sums=[(group, 1, block), (group, 1, block), (group, width, block)],
        interpret=interpret,
    )
    out, logsumexp = (checkpoint_name(result, "attention") for result in results)
    return out, (q, k, v, ends, out, logsumexp)


def _backward(
    block: int, interpret: Interpret, saved: tuple[Array, ...], d_out: Queries
) -> tuple[Queries, Keys, Keys, None]:
    q, k, v, ends, out, logsumexp = saved
    _, group, _, width = q.shape
    expected = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1).reshape(logsumexp.shape)
    at = _windows(q, block)
    inputs = [(q, at.queries), (k, at.keys), (v, at.keys), (ends, at.ends)]
    inputs += [(d_out, at.queries), (logsumexp, at.per_query), (expected, at.per_query)]
    (d_q,) = _launch(
        "dq",
        _dq_kernel,
        _schedule(ends, block, by_query=True),
        inputs,
        outputs=[(q, at.queries)],
        sums=[(group, width, block)],
        interpret=interpret,
    )
    d_k, d_v = _launch(
        "dkv",
        _dkv_kernel,
        _schedule(ends, block, by_query=False),
        inputs,
        outputs=[(k, at.keys), (v, at.keys)],
        sums=[(block, width), (block, width)],
        interpret=interpret,
    )
    return d_q, d_k, d_v, None


_attention.defvjp(_forward, _backward)
