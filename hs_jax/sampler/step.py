"""The one program of the engine: run spans of tokens over the paged cache, and sample after each."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt32

from hs_jax.model.decoder import Decoder
from hs_jax.model.ops import policy_logits
from hs_jax.model.sharding import constrain
from hs_jax.sampler.attention import CACHE_AXES, Cache, paged_attention, plan_pages


class StepInputs(NamedTuple):
    tokens: Int[Array, "rows span"]
    start: Int[Array, "rows"]  # The position of each row's first token.
    length: Int[Array, "rows"]  # 0 for a row of padding.
    page_table: Int[Array, "rows table"]
    temperature: Float[Array, "rows"]
    seed: UInt32[Array, "rows 2"]


@functools.partial(jax.jit, static_argnames=("mesh", "valid_ids", "tile"), donate_argnames="cache")
def sample_step(
    decoder: Decoder, cache: Cache, inputs: StepInputs, *, mesh: Mesh, valid_ids: int, tile: int
) -> tuple[Cache, Int[Array, "rows"], Float[Array, "rows"]]:
    """The cache with the spans in it, and for each row a token to follow it with its log-probability."""
    rows, span = inputs.tokens.shape
    positions = inputs.start[:, None] + jnp.arange(span)
    attend = functools.partial(paged_attention, plan_pages(inputs.page_table, positions, inputs.length, tile))
    hidden, cache = decoder(inputs.tokens, positions, attend, cache, mesh=mesh, dtype=cache.keys.dtype)

    last = hidden[jnp.arange(rows), jnp.maximum(inputs.length - 1, 0)]
    logprobs = jax.nn.log_softmax(policy_logits(last, decoder.head, inputs.temperature[:, None], valid_ids))
    # A draw depends on the request's seed and the token's position, never on the batch around it.
    keys = jax.random.wrap_key_data(inputs.seed, impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(keys, inputs.start + inputs.length)
    tokens = jax.vmap(jax.random.categorical)(keys, logprobs)
    cache = Cache(*(constrain(pages, mesh, *CACHE_AXES) for pages in cache))
    return cache, tokens, logprobs[jnp.arange(rows), tokens]
