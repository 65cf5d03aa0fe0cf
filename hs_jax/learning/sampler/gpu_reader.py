"""Reads the cache in place on a GPU, with a Pallas kernel.

A program takes a block of one row's queries and one key head, and follows the row's page table. A few long sequences
would leave most of a GPU idle, so each row's keys are cut into parts, whose softmaxes are merged afterwards (as in
Flash-Decoding). The cuts depend on the step's shape and the row's own length, never on the other rows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from hs_jax.learning.kernels.gpu_blocks import Ref, dot, side_for
from hs_jax.learning.kernels.online_softmax import Running
from hs_jax.learning.model.ops import MASKED
from hs_jax.learning.sampler.attention import Cache, Queries, Rows
from hs_jax.learning.sampler.pages import PAGE_TOKENS

_LARGEST_BLOCK = 64
_BLOCK_BYTES = 2**14  # Shared memory holds a block of queries, and up to three each of keys and values.
_MOST_PARTS, _SHORTEST_PART, _PARTS_BYTES = 32, 256, 2**24  # The parts' outputs are written, and read again.


class GpuReader(NamedTuple):
    interpret: bool = False

    def plan(self, rows: Rows) -> Rows:
        return rows

    def read(self, plan: Rows, cache: Cache, q: Queries) -> Queries:
        rows, kv_heads, queries, width = q.shape
        table_width = plan.page_table.shape[1]
        lanes = side_for(width)
        key_block = min(side_for(_BLOCK_BYTES // (lanes * q.dtype.itemsize)), _LARGEST_BLOCK)
        query_block = min(side_for(queries), key_block)
        parts = max(min(_MOST_PARTS, table_width * PAGE_TOKENS // _SHORTEST_PART, _PARTS_BYTES // (4 * q.size)), 1)
        blocks = pl.cdiv(queries, query_block)

        def by_part(columns: int) -> pl.BlockSpec:
            shape = (None, None, None, query_block, columns)
            return pl.BlockSpec(shape, lambda i, head, part: (part, i // blocks, head, i % blocks, 0))

        # Blocks may overhang their arrays, and only the kernel's masks keep it inside.
        pages = pl.BlockSpec((len(cache.keys), None, PAGE_TOKENS, lanes), lambda i, head, part: (0, head, 0, 0))
        running = pl.pallas_call(
            functools.partial(_kernel, queries=queries, width=width, key_block=key_block),
            grid=(rows * blocks, kv_heads, parts),
            in_specs=[
                pl.BlockSpec((None, table_width), lambda i, head, part: (i // blocks, 0)),
                pl.BlockSpec((None, query_block), lambda i, head, part: (i // blocks, i % blocks)),
                pl.BlockSpec(
                    (None, None, query_block, lanes), lambda i, head, part: (i // blocks, head, i % blocks, 0)
                ),
                pages,
                pages,
            ],
            out_specs=[by_part(1), by_part(1), by_part(lanes)],
            out_shape=[jax.ShapeDtypeStruct((parts, *q.shape[:3], last), jnp.float32) for last in (1, 1, width)],
            compiler_params=triton.CompilerParams(num_warps=4, num_stages=3),
            interpret=self.interpret,
            name="paged_attention",
        )(plan.page_table, jnp.repeat(plan.positions, queries // plan.positions.shape[1], axis=1), q, *cache)
        return _merged(Running(*running)).astype(q.dtype)


def _kernel(
    table: Ref, positions: Ref, q: Ref, keys: Ref, values: Ref, *out: Ref, queries: int, width: int, key_block: int
) -> None:
    """Writes a `Running` for its part of the keys, even if that is empty."""
    query_block, lanes = q.shape
    first_query = pl.program_id(0) % pl.cdiv(queries, query_block) * query_block
    is_query, is_lane = first_query + jnp.arange(query_block) < queries, jnp.arange(lanes)[None] < width
    positions = triton.load(positions, mask=is_query, other=-1)
    q = triton.load(q, mask=is_query[:, None] & is_lane, other=0)

    last = positions.max()
    blocks = (last + key_block) // key_block
    share = (blocks + pl.num_programs(2) - 1) // pl.num_programs(2)
    first_block = pl.program_id(2) * share

    def absorb(block: Array, running: Running) -> Running:
        key_positions = block * key_block + jnp.arange(key_block)
        inside = jnp.minimum(key_positions, last)  # A block may overhang the row's pages, and its table too.
        place = (table[inside // PAGE_TOKENS][:, None], inside[:, None] % PAGE_TOKENS, jnp.arange(lanes)[None])
        k, v = (triton.load(pages.at[place], mask=is_lane, other=0) for pages in (keys, values))
        scores = jnp.where(key_positions[None] <= positions[:, None], dot(q, k.T) * width**-0.5, MASKED)
        peak = jnp.maximum(running.peak, scores.max(axis=1, keepdims=True))
        weights, rescale = jnp.exp(scores - peak), jnp.exp(running.peak - peak)
        total = running.total * rescale + weights.sum(axis=1, keepdims=True)
        return Running(peak, total, running.weighted_values * rescale + dot(weights.astype(v.dtype), v))

    column = jnp.zeros((query_block, 1), jnp.float32)
    start = Running(column + MASKED, column, jnp.zeros(q.shape, jnp.float32))
    running = jax.lax.fori_loop(first_block, jnp.minimum(first_block + share, blocks), absorb, start)
    masks = (is_query[:, None], is_query[:, None], is_query[:, None] & is_lane)
    for reference, value, mask in zip(out, running, masks, strict=True):
        triton.store(reference, value, mask=mask)


def _merged(parts: Running) -> Queries:
    """A part in which a query saw no key has a peak so low that it counts for exactly 0."""
    rescale = jnp.exp(parts.peak - parts.peak.max(axis=0))
    return (parts.weighted_values * rescale).sum(axis=0) / (parts.total * rescale).sum(axis=0)
