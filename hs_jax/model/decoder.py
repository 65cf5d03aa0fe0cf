"""One decoder for dense Qwen3 and Llama.

A `Decoder` is a pytree of weights, so it passes through `jit`, `grad` and optax as it is. Attention is an
argument: the trainer passes tree attention, the sampler its KV cache.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from hs_jax.model.architecture import Architecture
from hs_jax.model.ops import project, rms_norm, rope_table, rotate
from hs_jax.model.sharding import constrain

Heads = Float[Array, "rows tokens heads head_width"]
Hidden = Float[Array, "rows tokens width"]
# From queries, keys, values, the layer's index and a cache, to the attended values and the cache.
Attend = Callable[[Heads, Heads, Heads, Int[Array, ""], Any], tuple[Heads, Any]]

_REMAT_POLICIES = {
    "layers": jax.checkpoint_policies.nothing_saveable,
    "keep_matmuls": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names("attention"),
    ),
}


class Weight(NamedTuple):
    hugging_face_name: str
    axes: tuple[str | None, ...]
    shape: tuple[int, ...]


def weight_table(a: Architecture) -> dict[str, Weight]:
    """Every weight of a model. Those of the layers are stacked along a first axis, for the scan."""
    q, kv = a.heads * a.head_width, a.kv_heads * a.head_width
    per_layer = {
        "attention_norm": Weight("input_layernorm", (None,), (a.width,)),
        "query": Weight("self_attn.q_proj", ("heads", "width"), (q, a.width)),
        "key": Weight("self_attn.k_proj", ("heads", "width"), (kv, a.width)),
        "value": Weight("self_attn.v_proj", ("heads", "width"), (kv, a.width)),
        "output": Weight("self_attn.o_proj", ("width", "heads"), (a.width, q)),
        "mlp_norm": Weight("post_attention_layernorm", (None,), (a.width,)),
        "gate": Weight("mlp.gate_proj", ("mlp", "width"), (a.mlp_width, a.width)),
        "up": Weight("mlp.up_proj", ("mlp", "width"), (a.mlp_width, a.width)),
        "down": Weight("mlp.down_proj", ("width", "mlp"), (a.width, a.mlp_width)),
    }
    if a.qk_norm:
        per_layer["query_norm"] = Weight("self_attn.q_norm", (None,), (a.head_width,))
        per_layer["key_norm"] = Weight("self_attn.k_norm", (None,), (a.head_width,))
    table = {
        name: Weight(
            f"model.layers.{{}}.{weight.hugging_face_name}.weight", ("layers", *weight.axes), (a.layers, *weight.shape)
        )
        for name, weight in per_layer.items()
    }
    table["embedding"] = Weight("model.embed_tokens.weight", ("vocabulary", "width"), (a.vocabulary, a.width))
    table["final_norm"] = Weight("model.norm.weight", (None,), (a.width,))
    if not a.tied:
        table["head"] = table["embedding"]._replace(hugging_face_name="lm_head.weight")
    return table


class Layer(nnx.Module):
    def __init__(self, architecture: Architecture, weights: Mapping[str, Array]) -> None:
        self.architecture = architecture
        self.weights = nnx.Dict({name: nnx.Param(weight) for name, weight in weights.items()})

    def __call__(self, x: Hidden, rope: Array, attend: Callable[..., tuple[Heads, Any]]) -> tuple[Hidden, Any]:
        a, w = self.architecture, {name: weight[...] for name, weight in self.weights.items()}

        normed = rms_norm(x, w["attention_norm"], a.norm_epsilon)
        q, k, v = (
            project(normed, w[name]).reshape(*x.shape[:2], -1, a.head_width) for name in ("query", "key", "value")
        )
        if a.qk_norm:
            q, k = rms_norm(q, w["query_norm"], a.norm_epsilon), rms_norm(k, w["key_norm"], a.norm_epsilon)
        attended, cache = attend(rotate(q, rope), rotate(k, rope), v)
        x = x + project(attended.reshape(*x.shape[:2], -1), w["output"])

        normed = rms_norm(x, w["mlp_norm"], a.norm_epsilon)
        gated = jax.nn.silu(project(normed, w["gate"])) * project(normed, w["up"])
        return x + project(gated, w["down"]), cache


class Decoder(nnx.Module):
    def __init__(self, architecture: Architecture, weights: Mapping[str, Any]) -> None:
        table = weight_table(architecture)
        stacked = {name for name, weight in table.items() if weight.axes[0] == "layers"}
        self.architecture = architecture
        self.layers = Layer(architecture, {name: weights[name] for name in sorted(stacked)})
        self.outer = nnx.Dict({name: nnx.Param(weights[name]) for name in sorted(table.keys() - stacked)})

    @property
    def head(self) -> Float[Array, "vocabulary width"]:
        return self.outer["embedding" if self.architecture.tied else "head"][...]

    def named_weights(self) -> dict[str, Any]:
        """The inverse of the constructor. Checkpoints hold these names, never Flax's own structure."""
        return {name: weight.get_value() for name, weight in (*self.layers.weights.items(), *self.outer.items())}

    def __call__(
        self,
        tokens: Int[Array, "rows tokens"],
        positions: Int[Array, "rows tokens"],
        attend: Attend,
        cache: Any = None,
        *,
        mesh: Mesh,
        dtype: jnp.dtype,
        remat: str = "none",
    ) -> tuple[Hidden, Any]:
        """The final hidden states, and the cache as `attend` left it."""
        rope = rope_table(positions, self.architecture)

        def step(carry: tuple[Hidden, Any], scanned: tuple[Layer, Array]) -> tuple[tuple[Hidden, Any], None]:
            (x, cache), (layer, index) = carry, scanned
            x = constrain(x, mesh, "rows", None, None)
            return layer(x, rope, lambda q, k, v: attend(q, k, v, index, cache)), None

        if remat != "none":
            step = jax.checkpoint(step, policy=_REMAT_POLICIES[remat], prevent_cse=False)
        # Gathered along its width first, as every other weight is; else XLA would replicate the activations.
        x = constrain(self.outer["embedding"][...], mesh, "vocabulary", None)[tokens].astype(dtype)
        (x, cache), _ = jax.lax.scan(step, (x, cache), (self.layers, jnp.arange(self.architecture.layers)))
        return rms_norm(x, self.outer["final_norm"][...], self.architecture.norm_epsilon), cache


def compute_dtype(name: str) -> jnp.dtype:
    """bfloat16 is no faster on most CPUs, so `auto` keeps float32 there."""
    automatic = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(automatic if name == "auto" else name)
