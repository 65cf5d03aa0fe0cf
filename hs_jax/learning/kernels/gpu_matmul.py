"""A grouped matmul as Pallas kernels for NVIDIA GPUs, which read each run's rows and its matrix where they lie.

Each run is cut into tiles from its own first row, so a tile has one matrix and each row of a result has one writer.
JAX's own kernels for this need Hopper or Blackwell.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

from hs_jax.learning.kernels.gpu_blocks import Ref, dot, side_for
from hs_jax.learning.kernels.gpu_tiles import MatmulTile, MatmulTiles, matmul_tiles
from hs_jax.learning.model.grouped_matmul import Inputs, Matrices, Outputs, Sizes


def gpu_matmul(
    x: Inputs, matrices: Matrices, sizes: Sizes, *, tiles: MatmulTiles | None = None, interpret: bool = False
) -> Outputs:
    # The rows after the last run are one more run, which has no matrix.
    bounds = jnp.concatenate([jnp.zeros(1, int), jnp.minimum(jnp.cumsum(sizes), len(x)), jnp.full(1, len(x))])
    return _matmul(tiles or matmul_tiles(x.dtype), interpret, x, matrices, bounds)


Bounds = Int[Array, "groups+2"]  # Run n has the rows from bounds[n] up to bounds[n + 1].


class _Span(NamedTuple):
    """One side of a block. What lies at `stop` or after it is neither read nor written."""

    start: Array
    size: int
    stop: Array | int


def _window(ref: Ref, rows: _Span, columns: _Span, *group: Array) -> tuple[Ref, Bool[Array, "rows columns"]]:
    row_inside, column_inside = (span.start + jnp.arange(span.size) < span.stop for span in (rows, columns))
    window = ref.at[*group, pl.ds(rows.start, rows.size), pl.ds(columns.start, columns.size)]
    return window, row_inside[:, None] & column_inside[None]


def _read(ref: Ref, rows: _Span, columns: _Span, *group: Array) -> Float[Array, "rows columns"]:
    window, inside = _window(ref, rows, columns, *group)
    return triton.load(window, mask=inside, other=0.0)


def _write(block: Float[Array, "rows columns"], ref: Ref, rows: _Span, columns: _Span, *group: Array) -> None:
    window, inside = _window(ref, rows, columns, *group)
    triton.store(window, block.astype(ref.dtype), mask=inside)


def _product_kernel(
    tile: MatmulTile, runs: Ref, starts: Ref, bounds: Ref, x: Ref, matrices: Ref, out: Ref, *, transpose: bool
) -> None:
    run = runs[pl.program_id(1)]
    rows = _Span(starts[pl.program_id(1)], tile.rows, bounds[run + 1])
    columns = _Span(pl.program_id(0) * tile.columns, tile.columns, out.shape[1])

    def add(n: Array, total: Array) -> Array:
        inner = _Span(n * tile.step, tile.step, x.shape[1])
        matrix = _read(matrices, columns, inner, run).T if transpose else _read(matrices, inner, columns, run)
        return total + dot(_read(x, rows, inner), matrix)

    has_work = (run < matrices.shape[0]) & (rows.start < rows.stop)
    steps = has_work.astype(jnp.int32) * pl.cdiv(x.shape[1], tile.step)
    _write(jax.lax.fori_loop(0, steps, add, jnp.zeros((tile.rows, tile.columns))), out, rows, columns)


def _weight_gradient_kernel(tile: MatmulTile, bounds: Ref, x: Ref, d_out: Ref, d_matrices: Ref) -> None:
    inputs = _Span(pl.program_id(0) * tile.columns, tile.columns, x.shape[1])
    outputs = _Span(pl.program_id(1) * tile.rows, tile.rows, d_out.shape[1])
    run = pl.program_id(2)
    start, stop = bounds[run], bounds[run + 1]

    def add(n: Array, total: Array) -> Array:
        rows = _Span(start + n * tile.step, tile.step, stop)
        return total + dot(_read(d_out, rows, outputs).T, _read(x, rows, inputs))

    total = jax.lax.fori_loop(0, pl.cdiv(stop - start, tile.step), add, jnp.zeros((tile.rows, tile.columns)))
    _write(total, d_matrices, outputs, inputs, run)


def _row_tiles(bounds: Bounds, rows: int, size: int) -> tuple[Int[Array, "tiles"], Int[Array, "tiles"]]:
    """Each tile's run and first row. There are enough for any runs; the spare ones start beyond the last row."""
    groups, counts = len(bounds) - 2, -(-jnp.diff(bounds) // size)
    first_tile, tile = jnp.cumsum(counts) - counts, jnp.arange(min(rows, pl.cdiv(rows, size) + groups))
    run = jnp.sum(first_tile[1:] <= tile[:, None], axis=1)
    return run, bounds[run] + (tile - first_tile[run]) * size


def _fitted(tile: MatmulTile, rows: int, columns: int, inner: int) -> MatmulTile:
    """No larger than the work, such as the few rows that each expert has in a sampler."""
    rows, columns, step = map(min, tile[:3], map(side_for, (rows, columns, inner)))
    return tile._replace(rows=rows, columns=columns, step=step)


def _launch(
    name: str,
    kernel: Callable[..., None],
    tile: MatmulTile,
    grid: tuple[int, ...],
    out: jax.ShapeDtypeStruct,
    interpret: bool,
) -> Callable[..., Array]:
    parameters = triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages)
    return pl.pallas_call(
        functools.partial(kernel, tile), out, grid=grid, compiler_params=parameters, name=name, interpret=interpret
    )


def _product(
    name: str, tile: MatmulTile, interpret: bool, x: Array, matrices: Matrices, bounds: Bounds, *, transpose: bool
) -> Float[Array, "rows columns"]:
    (rows, inner), columns = x.shape, matrices.shape[1 if transpose else 2]
    tile = _fitted(tile, pl.cdiv(rows, len(matrices)), columns, inner)
    runs, starts = _row_tiles(bounds, rows, tile.rows)
    kernel, grid = functools.partial(_product_kernel, transpose=transpose), (pl.cdiv(columns, tile.columns), len(runs))
    multiply = _launch(name, kernel, tile, grid, jax.ShapeDtypeStruct((rows, columns), x.dtype), interpret)
    return multiply(runs, starts, bounds, x, matrices.astype(x.dtype))


def _weight_gradient(
    tile: MatmulTile, interpret: bool, x: Inputs, matrices: Matrices, bounds: Bounds, d_out: Outputs
) -> Matrices:
    groups, outputs, inputs = matrices.shape
    tile = _fitted(tile, outputs, inputs, pl.cdiv(len(x), groups))
    grid = (pl.cdiv(inputs, tile.columns), pl.cdiv(outputs, tile.rows), groups)
    out = jax.ShapeDtypeStruct(matrices.shape, matrices.dtype)
    return _launch("grouped_matmul_dw", _weight_gradient_kernel, tile, grid, out, interpret)(bounds, x, d_out)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _matmul(tiles: MatmulTiles, interpret: bool, x: Inputs, matrices: Matrices, bounds: Bounds) -> Outputs:
    return _forward(tiles, interpret, x, matrices, bounds)[0]


def _forward(
    tiles: MatmulTiles, interpret: bool, x: Inputs, matrices: Matrices, bounds: Bounds
) -> tuple[Outputs, tuple[Array, ...]]:
    out = _product("grouped_matmul_forward", tiles.product, interpret, x, matrices, bounds, transpose=True)
    return out, (x, matrices, bounds)


def _backward(
    tiles: MatmulTiles, interpret: bool, saved: tuple[Array, ...], d_out: Outputs
) -> tuple[Inputs, Matrices, None]:
    x, matrices, bounds = saved
    d_x = _product("grouped_matmul_dx", tiles.product, interpret, d_out, matrices, bounds, transpose=False)
    return d_x, _weight_gradient(tiles.weight_gradient, interpret, x, matrices, bounds, d_out), None


_matmul.defvjp(_forward, _backward)
