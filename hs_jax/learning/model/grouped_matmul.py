"""Multiplies each run of rows by a matrix of its own. Rows after the last run give 0."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hs_jax.learning.model.matmul import einsum

Inputs = Float[Array, "rows inputs"]
Matrices = Float[Array, "groups outputs inputs"]
Sizes = Int[Array, "groups"]
Outputs = Float[Array, "rows outputs"]
GroupedMatmul = Callable[[Inputs, Matrices, Sizes], Outputs]

_LARGEST_TILE = 1024


def tiled_matmul(x: Inputs, matrices: Matrices, sizes: Sizes) -> Outputs:
    """Pads each run to whole tiles, so that one batched matmul does all of them.

    `jax.lax.ragged_dot` multiplies every row by every matrix on a CPU, and has been seen to on GPUs.
    """
    rows, groups = len(x), len(matrices)
    tile = min(1 << (rows // (4 * groups)).bit_length(), _LARGEST_TILE)
    tiles = min(rows, rows // tile + groups)
    tile_counts = -(-sizes // tile)
    padding = tile_counts * tile - sizes
    group = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(rows), side="right", method="compare_all")
    shift = jnp.append(jnp.cumsum(padding) - padding, tiles * tile)  # The last is out of bounds, so dropped.
    place = jnp.arange(rows) + shift[group]

    padded = jnp.zeros((tiles * tile, x.shape[1]), x.dtype).at[place].set(x, mode="drop", unique_indices=True)
    owner = jnp.repeat(jnp.arange(groups), tile_counts, total_repeat_length=tiles)
    out = einsum("tri,toi->tro", padded.reshape(tiles, tile, -1), matrices[owner])
    return out.reshape(tiles * tile, -1).at[place].get(mode="fill", fill_value=0, unique_indices=True)


def megablox_matmul(x: Inputs, matrices: Matrices, sizes: Sizes, *, interpret: bool = False) -> Outputs:
    """JAX's Pallas kernel for TPUs (after MegaBlocks, arXiv 2211.15841)."""
    from jax.experimental.pallas.ops.tpu import megablox

    def tiling(rows: int, inputs: int, outputs: int) -> tuple[int, int, int]:
        return math.gcd(rows, 512), min(inputs, _LARGEST_TILE), min(outputs, _LARGEST_TILE)

    # Given a run without a matrix, the kernel zeroes its rows, which it would else leave unwritten.
    sizes = jnp.append(sizes, len(x) - sizes.sum())
    return megablox.gmm(x, matrices, sizes, x.dtype, tiling, jnp.int32(0), None, True, interpret)
