"""What the optimiser carries from step to step: the weights, and Adam's moments of those that are trained."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike
from jaxtyping import Array

from hs_jax.core.seeds import derive_seed
from hs_jax.learning.model.architecture import Architecture
from hs_jax.learning.model.decoder import Decoder
from hs_jax.learning.model.sharding import sharding_for
from hs_jax.learning.model.weights import LORA_A, trained_names, weight_table

Gradients = dict[str, Array]  # By the names of the trained weights.


class TrainState(NamedTuple):
    params: Decoder
    adam: optax.ScaleByAdamState


def abstract_state(
    architecture: Architecture, mesh: Mesh | AbstractMesh, frozen_dtype: DTypeLike = jnp.float32, offload: bool = False
) -> TrainState:
    """A state's shapes, dtypes and shardings, without its memory. What is trained is float32."""
    trained = trained_names(architecture)
    weights = {
        name: weight.abstract(mesh, jnp.float32 if name in trained else frozen_dtype)
        for name, weight in weight_table(architecture).items()
    }
    moments = {name: weights[name] for name in trained}
    if offload:
        moments = {name: x.update(sharding=x.sharding.with_memory_kind("pinned_host")) for name, x in moments.items()}
    count = jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding_for(mesh, (), ()))
    return TrainState(Decoder(architecture, weights), optax.ScaleByAdamState(count, moments, moments))


def initial_state(base: Decoder, like: TrainState, seed: int = 0) -> TrainState:
    """Adds to `base` what it lacks, so that adapters change nothing at first and a critic's values are 0."""

    def fresh(name: str, x: jax.ShapeDtypeStruct) -> Array:
        if not name.endswith(LORA_A):
            return zeros_like(x)
        key, bound = jax.random.key(derive_seed(seed, name) % 2**31), x.shape[-1] ** -0.5  # The range is PEFT's.
        return jax.jit(lambda: jax.random.uniform(key, x.shape, x.dtype, -bound, bound), out_shardings=x.sharding)()

    given = base.named_weights()
    weights = {
        name: given[name] if name in given else fresh(name, x) for name, x in like.params.named_weights().items()
    }
    return TrainState(Decoder(like.params.architecture, weights), zeros_like(like.adam))


def zeros_like(tree: Any) -> Any:
    def zeros(x: Array) -> Array:
        on_device = jnp.zeros(x.shape, x.dtype, device=x.sharding.with_memory_kind("device"))
        return jax.device_put(on_device, x.sharding)

    return jax.tree.map(zeros, tree)


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, tree)


def to_named(state: TrainState) -> dict[str, Any]:
    """Plain nested dicts, so that a checkpoint outlives any version of Flax or optax."""
    return {"params": state.params.named_weights(), "adam": state.adam._asdict()}


def from_named(named: Mapping[str, Any], architecture: Architecture) -> TrainState:
    return TrainState(Decoder(architecture, named["params"]), optax.ScaleByAdamState(**named["adam"]))
