"""Attention over the paged KV cache.

Decoding is bound by reading the cache. So neighbouring rows may form a tile, which reads each page once, however many
of its rows hold it: a group's prompt is read once for the group. A mask keeps each row to its own pages.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hs_jax.model import online_softmax
from hs_jax.model.decoder import Heads
from hs_jax.sampler.pages import PAGE_TOKENS, SCRATCH_PAGE

PAGES_PER_BLOCK = 8
CACHE_AXES = (None, "heads", None, None)
Pages = Float[Array, "pages kv_heads page_tokens head_width"]


class Cache(NamedTuple):
    """Of one layer."""

    keys: Pages
    values: Pages


class PagePlan(NamedTuple):
    """Where a step writes and what it reads. It is the same for all layers."""

    positions: Int[Array, "rows span"]
    written: Int[Array, "rows span"]
    read: Int[Array, "tiles slots"]  # The different pages of each tile, and then the scratch page.
    starts: Int[Array, "tiles tile slots"]  # Each page's first position in each row, or one past all queries.
    blocks: Int[Array, ""]  # Of slots, that any tile uses.


def plan_pages(
    page_table: Int[Array, "rows table"], positions: Int[Array, "rows span"], length: Int[Array, "rows"], tile: int
) -> PagePlan:
    real = jnp.arange(positions.shape[1]) < length[:, None]
    written = jnp.take_along_axis(page_table, jnp.where(real, positions // PAGE_TOKENS, 0), axis=1)
    width = page_table.shape[1]
    reached = jnp.arange(width) * PAGE_TOKENS < (positions[:, 0] + length)[:, None]
    tables = jnp.where(reached, page_table, SCRATCH_PAGE).reshape(-1, tile, width)

    # Rows that share a page have it in the same column, since they share all before it.
    earlier = jnp.tri(tile, k=-1, dtype=bool)[:, :, None]
    first = (tables != SCRATCH_PAGE) & ~(earlier & (tables[:, :, None] == tables[:, None])).any(axis=2)
    counts = first.sum(axis=(1, 2))
    rows, columns = jax.vmap(functools.partial(jnp.nonzero, size=tile * width))(first)
    used = jnp.arange(tile * width) < counts[:, None]
    read = jnp.where(used, tables[jnp.arange(len(tables))[:, None], rows, columns], SCRATCH_PAGE)
    held = used[:, None] & (jnp.take_along_axis(tables, columns[:, None], axis=2) == read[:, None])
    starts = jnp.where(held, columns[:, None] * PAGE_TOKENS, positions.max() + 1)
    blocks = jnp.maximum(counts.max() - 1, 0) // PAGES_PER_BLOCK + 1  # With none, padding would store NaN.
    return PagePlan(positions, jnp.where(real, written, SCRATCH_PAGE), read, starts, blocks)


def paged_attention(plan: PagePlan, cache: Cache, q: Heads, k: Heads, v: Heads) -> tuple[Heads, Cache]:
    (tiles, tile, _), (_, span, kv_heads, width) = plan.starts.shape, k.shape
    slot = (plan.written, slice(None), plan.positions % PAGE_TOKENS)
    cache = Cache(cache.keys.at[slot].set(k), cache.values.at[slot].set(v))

    group = q.shape[2] // kv_heads
    queries = q.reshape(tiles, -1, kv_heads, group, width).transpose(0, 2, 3, 1, 4).reshape(tiles, kv_heads, -1, width)
    query_positions = plan.positions.reshape(tiles, tile, span, 1)

    def absorb(block: Array, running: online_softmax.Running) -> online_softmax.Running:
        pages, starts = (
            jax.lax.dynamic_slice_in_dim(x, block * PAGES_PER_BLOCK, PAGES_PER_BLOCK, axis=-1)
            for x in (plan.read, plan.starts)
        )
        index = (pages[:, None, :], jnp.arange(kv_heads)[:, None])
        keys, values = (stored[index].reshape(tiles, kv_heads, -1, width) for stored in cache)
        key_positions = (starts[..., None] + jnp.arange(PAGE_TOKENS)).reshape(tiles, tile, 1, -1)
        visible = (key_positions <= query_positions).reshape(tiles, 1, tile * span, -1)
        return online_softmax.absorb(running, queries, keys, values, jnp.tile(visible, (group, 1)))

    out = jax.lax.fori_loop(0, plan.blocks, absorb, online_softmax.start(queries)).output.astype(q.dtype)
    return out.reshape(tiles, kv_heads, group, -1, width).transpose(0, 3, 1, 2, 4).reshape(q.shape), cache
