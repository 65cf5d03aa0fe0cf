"""Qwen's mixture of experts. Tokens are sorted by expert and none is dropped, so the result is exact.

Along the mesh's expert axis each device keeps some of the experts. It gathers its peers' tokens, computes its own
experts' part for all of them, and the parts are summed on the way back.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from hs_jax.core.trajectory.routes import UNROUTED
from hs_jax.learning.model.architecture import Experts
from hs_jax.learning.model.grouped_matmul import GroupedMatmul
from hs_jax.learning.model.matmul import linear, standing_in
from hs_jax.learning.model.sharding import sharding_for

Tokens = Float[Array, "tokens width"]
Chosen = Int[Array, "tokens per_token"]
Shares = Float[Array, "tokens per_token"]
Matrices = tuple[Float[Array, "experts outputs inputs"], ...]  # Gate, up and down.


def route(
    x: Tokens, router: Float[Array, "experts width"], experts: Experts, replayed: Chosen | None = None
) -> tuple[Chosen, Chosen, Shares]:
    """The router's own choice, the experts that are used, and their shares.

    `replayed` fixes only which experts a token has (arXiv 2510.11370). The router sets their shares, and so learns.
    """
    logits = linear(x, router, jnp.float32)
    _, own = jax.lax.top_k(logits, experts.per_token)
    chosen = own if replayed is None else jnp.where(replayed == UNROUTED, own, replayed)
    if experts.renormalise:
        return own, chosen, jax.nn.softmax(jnp.take_along_axis(logits, chosen, axis=1))
    return own, chosen, jnp.take_along_axis(jax.nn.softmax(logits), chosen, axis=1)


def mixture_of_experts(
    x: Float[Array, "rows tokens width"],
    weights: Mapping[str, Array],
    experts: Experts,
    mesh: Mesh,
    matmul: GroupedMatmul,
    replayed: Int[Array, "rows tokens per_token"] | None = None,
) -> tuple[Float[Array, "rows tokens width"], Int[Array, "rows tokens per_token"]]:
    """Also gives the router's own choice."""
    by_token = sharding_for(mesh, ("rows", "tokens", None), x.shape).spec
    inward = sharding_for(mesh, ("experts", "mlp", None), weights["up"].shape).spec
    outward = sharding_for(mesh, ("experts", None, "mlp"), weights["down"].shape).spec
    peers = mesh.shape["expert"]

    def on_one_device(
        x: Array, replayed: Array | None, router: Array, rounded: Matrices, masters: Matrices
    ) -> tuple[Array, Array]:
        tokens, replayed = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (x, replayed))
        own, chosen, shares = route(tokens, router, experts, replayed)
        routed = (tokens, chosen, shares)

        def compute(tokens: Tokens, chosen: Chosen, shares: Shares) -> Tokens:
            matrices = tuple(standing_in(*pair).astype(x.dtype) for pair in zip(rounded, masters, strict=True))
            return _weighted_outputs(tokens, chosen, shares, matrices, matmul)

        @jax.checkpoint
        def with_peers(piece: tuple[Array, ...]) -> Array:
            tokens, chosen, shares = jax.lax.all_gather(piece, "expert", tiled=True)
            part = compute(tokens, chosen - jax.lax.axis_index("expert") * len(rounded[0]), shares)
            return jax.lax.psum_scatter(part, "expert", tiled=True)

        # In pieces, so that what is gathered is no larger than a device's own tokens.
        pieces = math.gcd(peers, len(tokens))
        split = tuple(array.reshape(pieces, -1, array.shape[-1]) for array in routed)
        out = (jax.lax.map(with_peers, split) if peers > 1 else compute(*routed)).reshape(x.shape)
        return jax.lax.psum(out, inward[1]) if inward[1] else out, own.reshape(*x.shape[:2], -1)

    masters = tuple(weights[name] for name in ("gate", "up", "down"))
    specs = (by_token, by_token, jax.P(), *[(inward, inward, outward)] * 2)
    return jax.shard_map(on_one_device, mesh=mesh, in_specs=specs, out_specs=by_token, check_vma=False)(
        x, replayed, weights["router"], tuple(master.astype(x.dtype) for master in masters), masters
    )


def _weighted_outputs(x: Tokens, chosen: Chosen, shares: Shares, matrices: Matrices, matmul: GroupedMatmul) -> Tokens:
    """A chosen expert that is not among `matrices` adds nothing."""
    gate, up, down = matrices
    expert = jnp.where(chosen >= 0, chosen, len(gate)).ravel()
    order = jnp.argsort(expert)
    inverse = jnp.argsort(order)
    sizes = jnp.sum(expert == jnp.arange(len(gate))[:, None], axis=1, dtype=jnp.int32)

    inputs = _permute(jnp.repeat(x, chosen.shape[1], axis=0), order, inverse)
    outputs = matmul(jax.nn.silu(matmul(inputs, gate, sizes)) * matmul(inputs, up, sizes), down, sizes)
    outputs = _permute(outputs, inverse, order).reshape(*chosen.shape, -1)
    return jnp.sum(outputs * shares[..., None], axis=1).astype(x.dtype)


@jax.custom_vjp
def _permute(x: Array, order: Int[Array, "rows"], inverse: Int[Array, "rows"]) -> Array:
    """`x[order]`. Its gradient is a gather too, where autodiff would make a slow scatter."""
    return x[order]


_permute.defvjp(lambda x, order, inverse: (x[order], inverse), lambda inverse, d_out: (d_out[inverse], None, None))
