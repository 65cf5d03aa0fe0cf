"""One vision transformer for Qwen3.5's tower and for SigLIP. They differ in their positions and in their last MLP."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hs_jax.learning.kernels.online_softmax import scores
from hs_jax.learning.model.matmul import einsum
from hs_jax.learning.model.ops import rotate

QUERIES = 256  # That attend at a time. The patches are padded to a multiple.

Hidden = Float[Array, "patches width"]
Pair = tuple[Array, Array]  # A weight and its bias.


class Tower(NamedTuple):
    heads: int
    merge: int  # A token is made of so many patches down and across.
    norm_epsilon: float
    rope_theta: float = 0  # 0 if patches are not rotated.


class Weights(NamedTuple):
    patch: Pair
    places: Float[Array, "side*side width"]
    blocks: Mapping[str, Pair]  # Stacked: before_attention, qkv, output, before_mlp, up and down.
    last_norm: Pair
    merger: list[Pair]


def patch_places(rows: int, columns: int, merge: int) -> Int[np.ndarray, "patches 2"]:
    """Each patch's row and column, when those of a token follow each other."""
    grid = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
    return grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


@functools.partial(jax.jit, static_argnums=0)
def encode(
    tower: Tower,
    w: Weights,
    patches: Float[Array, "patches values"],
    places: Int[Array, "patches 2"],
    grid: Int[Array, "2"],
) -> Float[Array, "tokens out_width"]:
    """Patches beyond those of the `grid` are padding, and so are the tokens that they give."""
    x = _affine(patches.astype(w.places.dtype), w.patch) + _stretched(w.places, places, grid)
    rope = _rope_table(places, x.shape[-1] // tower.heads, tower.rope_theta) if tower.rope_theta else None

    def block(x: Hidden, w: Mapping[str, Pair]) -> tuple[Hidden, None]:
        qkv = _affine(_layer_norm(x, w["before_attention"], tower.norm_epsilon), w["qkv"])
        q, k, v = qkv.reshape(len(x), 3, tower.heads, -1).swapaxes(0, 1)
        q, k = (q, k) if rope is None else (rotate(q, rope), rotate(k, rope))
        x += _affine(_attend(q, k, v, grid.prod()).reshape(x.shape), w["output"])
        up = _affine(_layer_norm(x, w["before_mlp"], tower.norm_epsilon), w["up"])
        return x + _affine(jax.nn.gelu(up, approximate=True), w["down"]), None

    x, _ = jax.lax.scan(block, x, w.blocks)
    x = _layer_norm(x, w.last_norm, tower.norm_epsilon).reshape(len(x) // tower.merge**2, -1)
    for layer in w.merger[:-1]:
        x = jax.nn.gelu(_affine(x, layer), approximate=False)
    return _affine(x, w.merger[-1])


def _affine(x: Float[Array, "rows inputs"], pair: Pair) -> Float[Array, "rows outputs"]:
    return einsum("ri,oi->ro", x, pair[0]) + pair[1]


def _layer_norm(x: Hidden, pair: Pair, epsilon: float) -> Hidden:
    centred = x - x.mean(axis=-1, keepdims=True, dtype=jnp.float32)
    normalised = centred * jax.lax.rsqrt(jnp.mean(centred * centred, axis=-1, keepdims=True) + epsilon)
    return (normalised * pair[0] + pair[1]).astype(x.dtype)


def _stretched(
    table: Float[Array, "side*side width"], places: Int[Array, "patches 2"], grid: Int[Array, "2"]
) -> Hidden:
    """The square table, interpolated bilinearly so that its corners meet the grid's."""
    side = math.isqrt(len(table))
    source = places * (side - 1) / jnp.maximum(grid - 1, 1)
    total: Any = 0
    for corner in np.ndindex(2, 2):
        near = jnp.floor(source) + np.array(corner)
        row, column = jnp.minimum(near, side - 1).astype(int).T
        total += (1 - jnp.abs(source - near)).prod(axis=1, keepdims=True) * table[row * side + column]
    return total.astype(table.dtype)


def _rope_table(places: Int[Array, "patches 2"], head_width: int, theta: float) -> Float[Array, "2 patches 1 half"]:
    """Half of the angles turn with the row, and half with the column."""
    frequencies = theta ** -np.linspace(0, 1, head_width // 4, endpoint=False, dtype=np.float32)
    angles = (places[..., None] * frequencies).reshape(len(places), 1, -1)
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def _attend(q: Array, k: Array, v: Array, real: Int[Array, ""]) -> Float[Array, "patches heads head_width"]:
    keys, values, visible = k.swapaxes(0, 1), v.swapaxes(0, 1), jnp.arange(len(k)) < real

    def some(queries: Float[Array, "queries heads head_width"]) -> Float[Array, "queries heads head_width"]:
        weights = jax.nn.softmax(scores(queries.swapaxes(0, 1), keys, visible))
        return einsum("hqk,hkd->hqd", weights.astype(v.dtype), values).swapaxes(0, 1)

    return jax.lax.map(some, q.reshape(-1, QUERIES, *q.shape[1:])).reshape(q.shape)
