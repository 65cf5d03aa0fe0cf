"""What the optimiser carries from step to step: float32 master weights and Adam's moments."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from hs_jax.model.architecture import Architecture
from hs_jax.model.decoder import Decoder, weight_table
from hs_jax.model.sharding import sharding_for


class TrainState(NamedTuple):
    params: Decoder
    adam: optax.ScaleByAdamState


def zeros_like(params: Decoder) -> Decoder:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), params)


def initial_state(params: Decoder, mesh: Mesh) -> TrainState:
    count = jnp.zeros((), jnp.int32, device=sharding_for(mesh, (), ()))
    return TrainState(params, optax.ScaleByAdamState(count, zeros_like(params), zeros_like(params)))


def abstract_state(architecture: Architecture, mesh: Mesh) -> TrainState:
    """A state's shapes, dtypes and shardings, without its memory."""
    weights = {
        name: jax.ShapeDtypeStruct(weight.shape, jnp.float32, sharding=sharding_for(mesh, weight.axes, weight.shape))
        for name, weight in weight_table(architecture).items()
    }
    count = jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding_for(mesh, (), ()))
    return from_named({"params": weights, "adam": {"count": count, "mu": weights, "nu": weights}}, architecture)


def to_named(state: TrainState) -> dict[str, Any]:
    """Plain nested dicts, so that a checkpoint outlives any version of Flax or optax."""
    count, mu, nu = state.adam
    adam = {"count": count, "mu": mu.named_weights(), "nu": nu.named_weights()}
    return {"params": state.params.named_weights(), "adam": adam}


def from_named(named: Mapping[str, Any], architecture: Architecture) -> TrainState:
    mu, nu = (Decoder(architecture, named["adam"][moment]) for moment in ("mu", "nu"))
    return TrainState(Decoder(architecture, named["params"]), optax.ScaleByAdamState(named["adam"]["count"], mu, nu))
