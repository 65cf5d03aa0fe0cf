"""Reads the cache in plain JAX, by gathering a block of pages at a time.

Decoding is bound by reading the cache. So neighbouring rows may form a tile, which reads each page once, however many
of its rows hold it: a group's prompt is read once for the group. A mask keeps each row to its own pages.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from hs_jax.learning.kernels import online_softmax
from hs_jax.learning.sampler.attention import Cache, Queries, Rows
from hs_jax.learning.sampler.pages import BLANK_PAGE, PAGE_TOKENS

PAGES_PER_BLOCK = 8


class Tiles(NamedTuple):
    """The tiles of a wave are computed side by side."""

    positions: Int[Array, "waves tiles tile span"]
    pages: Int[Array, "waves tiles slots"]  # The different pages of each tile, and then the blank page.
    starts: Int[Array, "waves tiles tile slots"]  # Each page's first position in each row, or one past all queries.
    blocks: Int[Array, "waves"]  # Of slots, that any tile uses.


class PortableReader(NamedTuple):
    tile: int = 1  # Rows of one token. In a tile, rounding depends on the neighbours.
    wave: int = 16  # Tiles.

    def plan(self, rows: Rows) -> Tiles:
        (count, span), width = rows.positions.shape, rows.page_table.shape[1]
        tile = math.gcd(count, self.tile if span == 1 else 1)
        reached = jnp.arange(width) * PAGE_TOKENS <= rows.positions.max(axis=1, keepdims=True)
        tables = jnp.where(reached, rows.page_table, BLANK_PAGE).reshape(-1, tile, width)

        # Rows that share a page have it in the same column, since they share all before it.
        earlier = jnp.tri(tile, k=-1, dtype=bool)[:, :, None]
        first = (tables != BLANK_PAGE) & ~(earlier & (tables[:, :, None] == tables[:, None])).any(axis=2)
        counts = first.sum(axis=(1, 2))
        owners, columns = jax.vmap(functools.partial(jnp.nonzero, size=tile * width))(first)
        used = jnp.arange(tile * width) < counts[:, None]
        pages = jnp.where(used, tables[jnp.arange(len(tables))[:, None], owners, columns], BLANK_PAGE)
        held = used[:, None] & (jnp.take_along_axis(tables, columns[:, None], axis=2) == pages[:, None])
        starts = jnp.where(held, columns[:, None] * PAGE_TOKENS, width * PAGE_TOKENS)

        positions, pages, starts, counts = (
            x.reshape(-1, math.gcd(len(tables), self.wave), *x.shape[1:])
            for x in (rows.positions.reshape(-1, tile, span), pages, starts, counts)
        )
        return Tiles(positions, pages, starts, -(-counts.max(axis=1) // PAGES_PER_BLOCK))

    def read(self, plan: Tiles, cache: Cache, q: Queries) -> Queries:
        by_tile = q.reshape(*plan.positions.shape[:3], *q.shape[1:]).swapaxes(2, 3)
        queries = by_tile.reshape(*by_tile.shape[:3], -1, q.shape[-1])

        def read_wave(wave: Array, out: Array) -> Array:
            return out.at[wave].set(_read_tiles(Tiles(*(x[wave] for x in plan)), cache, queries[wave]))

        out = jax.lax.fori_loop(0, jnp.count_nonzero(plan.blocks), read_wave, jnp.zeros(queries.shape, jnp.float32))
        return out.astype(q.dtype).reshape(by_tile.shape).swapaxes(2, 3).reshape(q.shape)


def _read_tiles(wave: Tiles, cache: Cache, q: Queries) -> Queries:
    (tiles, kv_heads, queries, width), tile = q.shape, wave.positions.shape[1]
    positions = jnp.repeat(wave.positions, queries // wave.positions[0].size, axis=2)[..., None]

    def absorb(block: Array, running: online_softmax.Running) -> online_softmax.Running:
        pages, starts = (
            jax.lax.dynamic_slice_in_dim(x, block * PAGES_PER_BLOCK, PAGES_PER_BLOCK, axis=-1)
            for x in (wave.pages, wave.starts)
        )
        index = (pages[:, None, :], jnp.arange(kv_heads)[:, None])
        keys, values = (stored[index].view(q.dtype).reshape(tiles, kv_heads, -1, width) for stored in cache)
        key_positions = (starts[..., None] + jnp.arange(PAGE_TOKENS)).reshape(tiles, tile, 1, -1)
        visible = (key_positions <= positions).reshape(tiles, 1, queries, -1)
        return online_softmax.absorb(running, q, keys, values, visible)

    return jax.lax.fori_loop(0, wave.blocks, absorb, online_softmax.start(q)).output
