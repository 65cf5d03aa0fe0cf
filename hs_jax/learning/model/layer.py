"""One layer: attention or a recurrence across tokens, and then an MLP or experts on each token alone."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from hs_jax.learning.model.architecture import Architecture, Recurrence
from hs_jax.learning.model.delta_rule import Signals
from hs_jax.learning.model.experts import mixture_of_experts
from hs_jax.learning.model.grouped_matmul import GroupedMatmul, tiled_matmul
from hs_jax.learning.model.lora import merge_adapters
from hs_jax.learning.model.ops import add_bias, project, rms_norm, rotate, rounded_to
from hs_jax.learning.model.weights import SHARED

Heads = Float[Array, "rows tokens heads head_width"]
Hidden = Float[Array, "rows tokens width"]
Choices = Int[Array, "rows tokens per_token"]
Named = Mapping[str, Array]
# Each gives its result, and what its caller wants back, such as a cache.
Attend = Callable[[Heads, Heads, Heads], tuple[Heads, Any]]  # From queries, keys and values.
Recur = Callable[[Signals, Float[Array, "key_heads channels taps"]], tuple[Heads, Any]]  # With the filters.


class Surroundings(NamedTuple):
    """What a layer takes from the trainer or the sampler."""

    mesh: Mesh
    rope: Float[Array, "2 rows tokens 1 half"]
    attend: Attend
    recur: Recur
    grouped_matmul: GroupedMatmul = tiled_matmul


class Layer(NamedTuple):
    """One layer's own inputs, or a stack of them."""

    weights: Named
    rotates: Bool[Array | np.ndarray, ""] | None = None  # None where all layers do.
    replayed: Choices | None = None


def rotations(a: Architecture) -> Bool[np.ndarray, "layers"] | None:
    return ~np.isin(np.arange(a.layers), a.unrotated_layers) if a.unrotated_layers else None


def run_layer(a: Architecture, layer: Layer, x: Hidden, around: Surroundings) -> tuple[Hidden, Any, Choices | None]:
    """Also gives what `attend` or `recur` handed back, and the router's own choice of experts."""
    w = merge_adapters(layer.weights, a.adapters)

    normed = rms_norm(x, w["attention_norm"], a.norm_epsilon, a.norm_offset)
    if a.recurrence and "qkv" in w:
        mixed, cache = _gated_delta_net(a.recurrence, w, normed, around.recur, a.norm_epsilon)
    else:
        mixed, cache = _attention(a, w, normed, around, layer.rotates)
    x = x + project(mixed.reshape(*x.shape[:2], -1), w["output"])

    normed = rms_norm(x, w["mlp_norm"], a.norm_epsilon, a.norm_offset)
    if not a.experts:
        return x + _mlp(w, normed), cache, None
    out, chosen = mixture_of_experts(normed, w, a.experts, around.mesh, around.grouped_matmul, layer.replayed)
    if a.experts.shared_width:
        out += jax.nn.sigmoid(project(normed, w["shared_router"])) * _mlp(w, normed, SHARED)
    return x + out, cache, chosen


def _mlp(w: Named, x: Hidden, prefix: str = "") -> Hidden:
    return project(jax.nn.silu(project(x, w[prefix + "gate"])) * project(x, w[prefix + "up"]), w[prefix + "down"])


def _attention(a: Architecture, w: Named, x: Hidden, around: Surroundings, rotates: Any) -> tuple[Heads, Any]:
    def heads(name: str, count: int) -> Heads:
        projected = project(x, w[name])
        return (add_bias(projected, w[f"{name}_bias"]) if a.qkv_bias else projected).reshape(*x.shape[:2], count, -1)

    def placed(heads: Heads, norm: str) -> Heads:
        heads = rms_norm(heads, w[norm], a.norm_epsilon, a.norm_offset) if a.qk_norm else heads
        rotated = rotate(heads, around.rope)
        return rotated if rotates is None else jnp.where(rotates, rotated, heads)

    q, k, v = heads("query", a.heads), heads("key", a.kv_heads), heads("value", a.kv_heads)
    q, gate = jnp.split(q, 2, axis=-1) if a.gated_attention else (q, None)
    attended, cache = around.attend(placed(q, "query_norm"), placed(k, "key_norm"), v)
    return attended if gate is None else attended * jax.nn.sigmoid(gate), cache


def _gated_delta_net(r: Recurrence, w: Named, x: Hidden, recur: Recur, epsilon: float) -> tuple[Heads, Any]:
    def by_key_head(channels: Float[Array, "*batch all_channels"]) -> Float[Array, "*batch key_heads channels"]:
        """The files have all queries, then all keys, then all values. So a device would hold parts of other heads."""
        keys = r.key_heads * r.key_width
        parts = jnp.split(channels, [keys, 2 * keys], axis=-1)
        return jnp.concatenate([part.reshape(*part.shape[:-1], r.key_heads, -1) for part in parts], axis=-1)

    filters, step_bias, log_rate = (rounded_to(x.dtype, w[name]) for name in ("filters", "step_bias", "log_rate"))
    log_decay = -jnp.exp(log_rate) * jax.nn.softplus(project(x, w["step"]).astype(jnp.float32) + step_bias)
    beta = jax.nn.sigmoid(project(x, w["beta"]).astype(jnp.float32))
    gates = (gate.reshape(*x.shape[:2], r.key_heads, r.group) for gate in (log_decay, beta))
    signals = Signals(by_key_head(project(x, w["qkv"])), *gates)
    out, cache = recur(signals, by_key_head(filters[:, 0].T).transpose(1, 2, 0))
    gate = project(x, w["output_gate"]).reshape(out.shape).astype(jnp.float32)
    return (rms_norm(out, w["output_norm"], epsilon) * jax.nn.silu(gate)).astype(x.dtype), cache
