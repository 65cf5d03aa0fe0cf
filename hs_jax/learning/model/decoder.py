"""One decoder for every family.

A `Decoder` is a pytree of weights, so it passes through `jit`, `grad` and optax as it is. How tokens see each other is
an argument: the trainer passes its trees, the sampler its caches.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from hs_jax.learning.model.architecture import Adapters, Architecture
from hs_jax.learning.model.layer import Choices, Hidden, Layer, Surroundings, rotations, run_layer
from hs_jax.learning.model.lora import merge_adapters
from hs_jax.learning.model.matmul import standing_in
from hs_jax.learning.model.ops import rms_norm
from hs_jax.learning.model.remat import keepable, rematerialised
from hs_jax.learning.model.sharding import constrain
from hs_jax.learning.model.weights import head_name, layer_weights, trained_names, weight_table

Table = Float[Array, "vocabulary width"]
Routes = Int[Array, "layers rows tokens per_token"]


class Decoder(nnx.Module):
    def __init__(self, architecture: Architecture, weights: Mapping[str, Any]) -> None:
        self.architecture = architecture
        self.weights = nnx.Dict({name: nnx.Param(weights[name]) for name in sorted(weight_table(architecture))})

    @property
    def head(self) -> Table:
        return self.weights[head_name(self.architecture)][...]

    def named_weights(self) -> dict[str, Any]:
        """The inverse of the constructor. Checkpoints hold these names, never Flax's own structure."""
        return {name: weight.get_value() for name, weight in self.weights.items()}

    def trained_weights(self) -> dict[str, Any]:
        weights = self.named_weights()
        return {name: weights[name] for name in trained_names(self.architecture)}

    def with_weights(self, changed: Mapping[str, Any]) -> "Decoder":
        return Decoder(self.architecture, self.named_weights() | dict(changed))

    def __call__(
        self,
        tokens: Int[Array, "rows tokens"],
        around: Surroundings,
        dtype: jnp.dtype,
        remat: str = "none",
        replayed: Routes | None = None,
        patches: Hidden | None = None,
    ) -> tuple[Hidden, Routes | None]:
        """The final hidden states, and the experts that the routers would choose themselves."""
        a, mesh, weights = self.architecture, around.mesh, self.named_weights()
        rounded = rounded_table(weights["embedding"], mesh, dtype)
        x = standing_in(embed(rounded, tokens, mesh), embed(weights["embedding"], tokens, mesh)).astype(dtype)
        x, chosen = _scan_layers(a, weights, with_patches(x, tokens, patches), around, remat, replayed)
        return rms_norm(x, weights["final_norm"], a.norm_epsilon, a.norm_offset), chosen


def _scan_layers(
    a: Architecture, weights: Mapping[str, Array], x: Hidden, around: Surroundings, remat: str, replayed: Routes | None
) -> tuple[Hidden, Routes | None]:
    """Each kind of layer is compiled once, however many there are of it."""

    def one_layer(x: Hidden, layer: Layer) -> tuple[Hidden, Choices | None]:
        x = keepable(constrain(x, around.mesh, "rows", "tokens", None), "input")
        x, _, chosen = run_layer(a, layer, x, around)
        return x, chosen

    step, attending = rematerialised(one_layer, remat), layer_weights(weights, a, recurrent=False)
    if not a.recurrence:
        return jax.lax.scan(step, x, Layer(attending, rotations(a), replayed))

    def one_period(x: Hidden, stacks: tuple[Any, Any, Routes | None]) -> tuple[Hidden, Routes | None]:
        recurrent, last, routes = stacks
        x, first_chosen = jax.lax.scan(step, x, Layer(recurrent, None, None if routes is None else routes[:-1]))
        x, chosen = step(x, Layer(last, None, None if routes is None else routes[-1]))
        return x, None if chosen is None else jnp.concatenate([first_chosen, chosen[None]])

    def by_period(tree: Any) -> Any:
        return jax.tree.map(lambda stack: stack.reshape(len(a.attention_layers), -1, *stack.shape[1:]), tree)

    stacks = (by_period(layer_weights(weights, a, recurrent=True)), attending, by_period(replayed))
    x, chosen = jax.lax.scan(one_period, x, stacks)
    return x, None if chosen is None else chosen.reshape(a.layers, *chosen.shape[2:])


def rounded_table(table: Table, mesh: Mesh, dtype: jnp.dtype) -> Table:
    """Pinned to its shards. Else XLA would gather the float32 and round it afterwards."""
    return constrain(table.astype(dtype), mesh, "vocabulary", "width")


def embed(embedding: Table, tokens: Int[Array, "rows tokens"], mesh: Mesh) -> Hidden:
    # Gathered along its width first, as every other weight is; else XLA would replicate the activations.
    return constrain(embedding, mesh, "vocabulary", None)[tokens]


def with_patches(x: Hidden, tokens: Int[Array, "rows tokens"], patches: Hidden | None) -> Hidden:
    """A negative token stands for a piece of an image, whose embedding is in `patches`."""
    return x if patches is None else jnp.where(tokens[..., None] < 0, patches.astype(x.dtype), x)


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
