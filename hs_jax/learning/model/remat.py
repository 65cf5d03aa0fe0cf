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
_COPIES_IN_A_RECURRENCE = 12  # Of a key and a value in float32, for each token and head. Fitted to the GPU compiler.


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
    """On each device, for a micro-batch of `tokens`: a mean layer's matmuls' results, before its MLP and in it."""
    tensor, mlps = mesh.shape["tensor"], a.experts.per_token if a.experts else 1
    heads = len(a.attention_layers) * ((2 + a.gated_attention) * a.heads + 2 * a.kv_heads) * a.head_width
    if r := a.recurrence:
        heads += len(a.recurrent_layers) * (r.key_heads * r.channels + r.value_heads * r.value_width)
    mixing = 2 * a.width + heads // a.layers // tensor
    if a.experts and a.experts.shared_width:  # Counted here, since it is kept as the other experts are not.
        mixing += 2 * a.experts.shared_width // tensor + a.width
    mlp = mlps * (2 * a.mlp_width // tensor + (2 * a.width if a.experts else 0))
    size = dtype.itemsize * _tokens_on_a_device(mesh, tokens)
    return mixing * size, mlp * size


def recurrence_bytes(a: Architecture, mesh: Mesh | AbstractMesh, tokens: int) -> int:
    """On each device, for a micro-batch of `tokens`: what the delta rule of one layer needs while it is at work."""
    numbers = r.value_heads * (r.key_width + r.value_width) // mesh.shape["tensor"] if (r := a.recurrence) else 0
    return _COPIES_IN_A_RECURRENCE * 4 * numbers * _tokens_on_a_device(mesh, tokens)


def activation_bytes(a: Architecture, mesh: Mesh | AbstractMesh, tokens: int, dtype: jnp.dtype) -> tuple[int, int]:
    """On each device, for a micro-batch of `tokens`: what `keep_matmuls` keeps, and what the layer at work needs."""
    mixing, mlp = layer_bytes(a, mesh, tokens, dtype)
    kept = mixing if a.experts else mixing + mlp  # Experts are always computed again.
    return a.layers * kept, _COPIES_AT_WORK * (mixing + mlp) + recurrence_bytes(a, mesh, tokens)


def _tokens_on_a_device(mesh: Mesh | AbstractMesh, tokens: int) -> int:
    return tokens // (rows_per_batch(mesh) * mesh.shape["sequence"])
