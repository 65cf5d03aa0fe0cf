"""One decoder for Qwen3, Qwen3-MoE and Llama.

A `Decoder` is a pytree of weights, so it passes through `jit`, `grad` and optax as it is. Attention is an
argument: the trainer passes tree attention, the sampler its KV cache.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from hs_jax.learning.model.architecture import Adapters, Architecture
from hs_jax.learning.model.experts import mixture_of_experts
from hs_jax.learning.model.grouped_matmul import GroupedMatmul, tiled_matmul
from hs_jax.learning.model.lora import merge_adapters
from hs_jax.learning.model.matmul import standing_in
from hs_jax.learning.model.ops import project, rms_norm, rope_table, rotate
from hs_jax.learning.model.remat import keepable, rematerialised
from hs_jax.learning.model.sharding import constrain
from hs_jax.learning.model.weights import head_name, trained_names, weight_table

Heads = Float[Array, "rows tokens heads head_width"]
Hidden = Float[Array, "rows tokens width"]
Table = Float[Array, "vocabulary width"]
# From queries, keys and values, to the attended values and what the caller wants back, such as its KV cache.
Attend = Callable[[Heads, Heads, Heads], tuple[Heads, Any]]


class Layer(nnx.Module):
    def __init__(self, architecture: Architecture, weights: Mapping[str, Array]) -> None:
        self.architecture = architecture
        self.weights = nnx.Dict({name: nnx.Param(weight) for name, weight in weights.items()})

    def __call__(self, x: Hidden, rope: Array, attend: Attend, mesh: Mesh, matmul: GroupedMatmul) -> tuple[Hidden, Any]:
        a = self.architecture
        w = merge_adapters({name: weight[...] for name, weight in self.weights.items()}, a.adapters)

        normed = rms_norm(x, w["attention_norm"], a.norm_epsilon)
        q, k, v = (
            project(normed, w[name]).reshape(*x.shape[:2], -1, a.head_width) for name in ("query", "key", "value")
        )
        if a.qk_norm:
            q, k = rms_norm(q, w["query_norm"], a.norm_epsilon), rms_norm(k, w["key_norm"], a.norm_epsilon)
        attended, cache = attend(rotate(q, rope), rotate(k, rope), v)
        x = x + project(attended.reshape(*x.shape[:2], -1), w["output"])

        normed = rms_norm(x, w["mlp_norm"], a.norm_epsilon)
        if a.experts:
            return x + mixture_of_experts(normed, w, a.experts, mesh, matmul), cache
        gated = jax.nn.silu(project(normed, w["gate"])) * project(normed, w["up"])
        return x + project(gated, w["down"]), cache


class Decoder(nnx.Module):
    def __init__(self, architecture: Architecture, weights: Mapping[str, Any]) -> None:
        table = weight_table(architecture)
        stacked = {name for name, weight in table.items() if weight.stacked}
        self.architecture = architecture
        self.layers = Layer(architecture, {name: weights[name] for name in sorted(stacked)})
        self.outer = nnx.Dict({name: nnx.Param(weights[name]) for name in sorted(table.keys() - stacked)})

    @property
    def head(self) -> Table:
        return self.outer[head_name(self.architecture)][...]

    def named_weights(self) -> dict[str, Any]:
        """The inverse of the constructor. Checkpoints hold these names, never Flax's own structure."""
        return {name: weight.get_value() for name, weight in (*self.layers.weights.items(), *self.outer.items())}

    def trained_weights(self) -> dict[str, Any]:
        weights = self.named_weights()
        return {name: weights[name] for name in trained_names(self.architecture)}

    def with_weights(self, changed: Mapping[str, Any]) -> "Decoder":
        return Decoder(self.architecture, self.named_weights() | dict(changed))

    def __call__(
        self,
        tokens: Int[Array, "rows tokens"],
        positions: Int[Array, "rows tokens"],
        attend: Attend,
        *,
        mesh: Mesh,
        dtype: jnp.dtype,
        remat: str = "none",
        grouped_matmul: GroupedMatmul = tiled_matmul,
    ) -> Hidden:
        """The final hidden states."""
        rope = rope_table(positions, self.architecture)

        def step(x: Hidden, layer: Layer) -> tuple[Hidden, Any]:
            x = keepable(constrain(x, mesh, "rows", "tokens", None), "input")
            return layer(x, rope, attend, mesh, grouped_matmul)

        master = self.outer["embedding"][...]
        rounded = rounded_table(master, mesh, dtype)
        x = standing_in(embed(rounded, tokens, mesh), embed(master, tokens, mesh)).astype(dtype)
        x, _ = jax.lax.scan(rematerialised(step, remat), x, self.layers)
        return rms_norm(x, self.outer["final_norm"][...], self.architecture.norm_epsilon)


def rounded_table(table: Table, mesh: Mesh, dtype: jnp.dtype) -> Table:
    """Pinned to its shards. Else XLA would gather the float32 and round it afterwards."""
    return constrain(table.astype(dtype), mesh, "vocabulary", "width")


def embed(embedding: Table, tokens: Int[Array, "rows tokens"], mesh: Mesh) -> Hidden:
    # Gathered along its width first, as every other weight is; else XLA would replicate the activations.
    return constrain(embedding, mesh, "vocabulary", None)[tokens]


def without_adapters(decoder: Decoder, dtype: jnp.dtype) -> Decoder:
    """The same model in plain weights. Only a model that has adapters is copied, and then to `dtype`."""
    if not (adapters := decoder.architecture.adapters):
        return decoder
    plain, weights = dataclasses.replace(decoder.architecture, adapters=None), decoder.named_weights()
    shardings = {name: weights[name].sharding for name in weight_table(plain)}
    merge = jax.jit(_merged_in, static_argnums=(1, 2), out_shardings=shardings)
    return Decoder(plain, merge(weights, adapters, dtype))


def _merged_in(weights: Mapping[str, Array], adapters: Adapters, dtype: jnp.dtype) -> dict[str, Array]:
    return {name: weight.astype(dtype) for name, weight in merge_adapters(weights, adapters).items()}


def compute_dtype(name: str, platform: str | None = None) -> jnp.dtype:
    """Here `auto` is float32 on every CPU. A run first makes its own choice, in `jobs.setup.precision`."""
    automatic = "float32" if (platform or jax.default_backend()) == "cpu" else "bfloat16"
    return jnp.dtype(automatic if name == "auto" else name)
