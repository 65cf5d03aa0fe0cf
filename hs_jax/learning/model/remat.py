"""What a layer keeps for the backward pass, and what it computes again there."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array

from hs_jax.learning.model.architecture import Architecture
from hs_jax.learning.model.sharding import rows_per_batch

_KEPT = {"layers": ("input",), "always": ("input",), "keep_matmuls": ("input", "projection", "attention")}
_COPIES_AT_WORK = 5  # Of a layer's activations: their gradients, and what lies between the matmuls.


def named(x: Array, name: str) -> Array:
    """`x`, under a name by which it can be kept. It has no gradient, so it is for the forward rule of a custom one.

    To add one layer's bfloat16 to the stack of all, a CPU would convert the whole stack. Integers it just writes.
    """
    return checkpoint_name(x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x, name).view(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def keepable(x: Array, name: str) -> Array:
    """As `named`, with a gradient."""
    return x


keepable.defjvp(lambda name, primals, tangents: (named(primals[0], name), tangents[0]))


def rematerialised(layer: Callable[..., Any], remat: str) -> Callable[..., Any]:
    """For use in the body of a scan."""
    if remat == "none":
        return layer
    return jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names(*_KEPT[remat]), prevent_cse=False)


def layer_bytes(a: Architecture, mesh: Mesh | AbstractMesh, tokens: int, dtype: jnp.dtype) -> tuple[int, int]:
    """On each device, for a micro-batch of `tokens`: the results of a layer's matmuls, in attention and in the MLP."""
    tensor, mlps = mesh.shape["tensor"], a.experts.per_token if a.experts else 1
    attention = 2 * a.width + 2 * (a.heads + a.kv_heads) * a.head_width // tensor
    mlp = mlps * (2 * a.mlp_width // tensor + (2 * a.width if a.experts else 0))
    size = dtype.itemsize * tokens // (rows_per_batch(mesh) * mesh.shape["sequence"])
    return attention * size, mlp * size


def activation_bytes(a: Architecture, mesh: Mesh | AbstractMesh, tokens: int, dtype: jnp.dtype) -> tuple[int, int]:
    """On each device, for a micro-batch of `tokens`: what `keep_matmuls` keeps, and what the layer at work needs."""
    attention, mlp = layer_bytes(a, mesh, tokens, dtype)
    kept = attention if a.experts else attention + mlp  # Experts are always computed again.
    return a.layers * kept, _COPIES_AT_WORK * (attention + mlp)
