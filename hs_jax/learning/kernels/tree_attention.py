"""Tree attention over a mesh: key k is visible to query q exactly when k <= q < subtree_end[k].

Each device attends whole rows, for some of the heads. Where a row's tokens are split over devices, an all-to-all
trades tokens for heads on the way in and back on the way out (DeepSpeed-Ulysses, arXiv 2309.14509).
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from hs_jax.learning.kernels.blocked_attention import blocked_attention
from hs_jax.learning.model.sharding import sharding_for

RowAttention = Callable[[Array, Array, Array, Array], Array]  # As `blocked_attention`.


def tree_attention(
    q: Float[Array, "rows tokens heads head_width"],
    k: Float[Array, "rows tokens kv_heads head_width"],
    v: Float[Array, "rows tokens kv_heads head_width"],
    subtree_end: Int[Array, "rows tokens"],
    mesh: Mesh,
    attend_row: RowAttention = blocked_attention,
) -> Float[Array, "rows tokens heads head_width"]:
    heads = sharding_for(mesh, ("rows", "tokens", "heads", None), k.shape).spec
    ends = sharding_for(mesh, ("rows", None), subtree_end.shape).spec
    parts = mesh.shape["sequence"] if heads[1] else 1

    def to_whole_rows(x: Array) -> Array:
        x = jnp.repeat(x, parts // math.gcd(parts, x.shape[2]), axis=2)  # There may be fewer KV heads than devices.
        return jax.lax.all_to_all(x, "sequence", split_axis=2, concat_axis=1, tiled=True)

    def on_one_device(q: Array, k: Array, v: Array, subtree_end: Array) -> Array:
        if parts > 1:
            q, k, v = map(to_whole_rows, (q, k, v))
        # Not vmap, under which every row would loop as long as the longest.
        out = jnp.stack([attend_row(*row) for row in zip(q, k, v, subtree_end, strict=True)])
        return jax.lax.all_to_all(out, "sequence", split_axis=1, concat_axis=2, tiled=True) if parts > 1 else out

    specs = (heads, heads, heads, ends)
    return jax.shard_map(on_one_device, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)(
        q, k, v, subtree_end
    )
