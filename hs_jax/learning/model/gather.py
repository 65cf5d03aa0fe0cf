"""Brings sharded weights to the host a layer at a time, so that no device ever holds more than one whole."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array

from hs_jax.learning.model.decoder import Decoder
from hs_jax.learning.model.weights import weight_table


def gather_to_host(decoder: Decoder, dtype: jnp.dtype, keep: bool) -> Decoder | None:
    """Every process must call this. Those that `keep` the result get NumPy arrays, and the others None."""
    table, weights = weight_table(decoder.architecture), {}
    for name, weight in decoder.named_weights().items():
        weights[name] = np.empty(weight.shape if keep else 0, dtype)
        for index in np.ndindex(weight.shape[: min(table[name].stacked, 1)]):
            part = _whole(weight, index, dtype, NamedSharding(weight.sharding.mesh, jax.P())).block_until_ready()
            if keep:
                weights[name][index] = part.addressable_data(0)
    return Decoder(decoder.architecture, weights) if keep else None


@functools.partial(jax.jit, static_argnums=(2, 3))
def _whole(weight: Array, index: tuple[int, ...], dtype: jnp.dtype, everywhere: NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(weight[index].astype(dtype), everywhere)
