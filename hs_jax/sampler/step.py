"""The one program of the engine: run spans of tokens over the paged cache, and sample after each."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt32

from hs_jax.model import online_softmax
from hs_jax.model.decoder import Decoder, Heads
from hs_jax.model.ops import policy_logits
from hs_jax.model.sharding import constrain
from hs_jax.sampler.pages import PAGE_TOKENS, SCRATCH_PAGE

PAGES_PER_BLOCK = 8
CACHE_AXES = (None, None, "heads", None, None)
Pages = Float[Array, "layers pages kv_heads page_tokens head_width"]


class Cache(NamedTuple):
    keys: Pages
    values: Pages


class StepInputs(NamedTuple):
    tokens: Int[Array, "rows span"]
    start: Int[Array, "rows"]  # The position of each row's first token.
    length: Int[Array, "rows"]  # 0 for a row of padding.
    page_table: Int[Array, "rows table"]
    temperature: Float[Array, "rows"]
    seed: UInt32[Array, "rows 2"]


@functools.partial(jax.jit, static_argnames=("mesh", "valid_ids"), donate_argnames="cache")
def sample_step(
    decoder: Decoder, cache: Cache, inputs: StepInputs, *, mesh: Mesh, valid_ids: int
) -> tuple[Cache, Int[Array, "rows"], Float[Array, "rows"]]:
    """The cache with the spans in it, and for each row a token to follow it with its log-probability."""
    rows, span = inputs.tokens.shape
    positions = inputs.start[:, None] + jnp.arange(span)
    attend = functools.partial(_paged_attention, inputs, positions)
    hidden, cache = decoder(inputs.tokens, positions, attend, cache, mesh=mesh, dtype=cache.keys.dtype)

    last = hidden[jnp.arange(rows), jnp.maximum(inputs.length - 1, 0)]
    logprobs = jax.nn.log_softmax(policy_logits(last, decoder.head, inputs.temperature[:, None], valid_ids))
    # A draw depends on the request's seed and the token's position, never on the batch around it.
    keys = jax.random.wrap_key_data(inputs.seed, impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(keys, inputs.start + inputs.length)
    tokens = jax.vmap(jax.random.categorical)(keys, logprobs)
    cache = Cache(*(constrain(pages, mesh, *CACHE_AXES) for pages in cache))
    return cache, tokens, logprobs[jnp.arange(rows), tokens]


def _paged_attention(
    inputs: StepInputs, positions: Int[Array, "rows span"], q: Heads, k: Heads, v: Heads, layer: Array, cache: Cache
) -> tuple[Heads, Cache]:
    rows, span, kv_heads, width = k.shape
    real = jnp.arange(span) < inputs.length[:, None]
    page = jnp.take_along_axis(inputs.page_table, jnp.where(real, positions // PAGE_TOKENS, 0), axis=1)
    slot = (layer, jnp.where(real, page, SCRATCH_PAGE), slice(None), positions % PAGE_TOKENS)
    cache = Cache(cache.keys.at[slot].set(k), cache.values.at[slot].set(v))

    queries = q.reshape(rows, span, kv_heads, -1, width).transpose(0, 2, 3, 1, 4).reshape(rows, kv_heads, -1, width)
    query_positions = jnp.tile(positions, q.shape[2] // kv_heads)[:, None, :, None]
    block_tokens = PAGES_PER_BLOCK * PAGE_TOKENS

    def absorb(block: Array, running: online_softmax.Running) -> online_softmax.Running:
        pages = jax.lax.dynamic_slice_in_dim(inputs.page_table, block * PAGES_PER_BLOCK, PAGES_PER_BLOCK, axis=1)
        index = (layer, pages[:, None, :], jnp.arange(kv_heads)[:, None])
        keys, values = (stored[index].reshape(rows, kv_heads, block_tokens, width) for stored in cache)
        visible = block * block_tokens + jnp.arange(block_tokens) <= query_positions
        return online_softmax.absorb(running, queries, keys, values, visible)

    blocks = (jnp.max(inputs.start + inputs.length) + block_tokens - 1) // block_tokens
    out = jax.lax.fori_loop(0, blocks, absorb, online_softmax.start(queries)).output.astype(q.dtype)
    return out.reshape(rows, kv_heads, -1, span, width).transpose(0, 3, 1, 2, 4).reshape(q.shape), cache
