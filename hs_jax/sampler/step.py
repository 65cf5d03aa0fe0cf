"""The engine's step: run spans of tokens over the paged cache, and sample after each.

The layers are a Python loop over one compiled program. Under a scan a CPU would copy each layer's weights out of
their stack in every step, which takes about as long as to use them.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt32

from hs_jax.model.architecture import Architecture
from hs_jax.model.decoder import Hidden, Layer, embed
from hs_jax.model.grouped_matmul import tiled_matmul
from hs_jax.model.ops import policy_logits, rms_norm, rope_table
from hs_jax.model.sharding import constrain
from hs_jax.model.weights import head_name
from hs_jax.sampler.attention import CACHE_AXES, Cache, PagePlan, paged_attention, plan_pages

Named = dict[str, Array]


class Weights(NamedTuple):
    layers: list[Named]
    outer: Named


class Program(NamedTuple):
    architecture: Architecture
    mesh: Mesh
    valid_ids: int


class StepInputs(NamedTuple):
    tokens: Int[Array, "rows span"]
    start: Int[Array, "rows"]  # The position of each row's first token.
    length: Int[Array, "rows"]  # 0 for a row of padding.
    page_table: Int[Array, "rows table"]


class Draws(NamedTuple):
    temperature: Float[Array, "rows"]
    seed: UInt32[Array, "rows 2"]


def sample_step(
    program: Program, weights: Weights, caches: list[Cache], inputs: StepInputs, draws: Draws, tile: int
) -> tuple[list[Cache], Int[Array, "rows"], Float[Array, "rows"]]:
    """Consumes each layer's cache. Gives them with the spans in, and each row's next token with its log-probability."""
    (x, rope, plan), filled = _begin(program, weights.outer, inputs, tile), []
    for layer, cache in zip(weights.layers, caches, strict=True):
        x, cache = _run_layer(program, layer, x, rope, plan, cache)
        filled.append(cache)
    tokens, logprobs = _draw(program, weights.outer, x, inputs.start, inputs.length, draws)
    return filled, tokens, logprobs


@functools.partial(jax.jit, static_argnames=("program", "tile"))
def _begin(program: Program, outer: Named, inputs: StepInputs, tile: int) -> tuple[Hidden, Array, PagePlan]:
    positions = inputs.start[:, None] + jnp.arange(inputs.tokens.shape[1])
    x = constrain(embed(outer["embedding"], inputs.tokens, program.mesh), program.mesh, None, None, None)
    return x, rope_table(positions, program.architecture), plan_pages(inputs.page_table, positions, inputs.length, tile)


@functools.partial(jax.jit, static_argnames="program", donate_argnames="cache")
def _run_layer(
    program: Program, weights: Named, x: Hidden, rope: Array, plan: PagePlan, cache: Cache
) -> tuple[Hidden, Cache]:
    architecture, mesh, _ = program
    attend = functools.partial(paged_attention, plan, cache)
    x, cache = Layer(architecture, weights)(x, rope, attend, mesh, tiled_matmul)
    return constrain(x, mesh, None, None, None), Cache(*(constrain(pages, mesh, *CACHE_AXES) for pages in cache))


@functools.partial(jax.jit, static_argnames="program")
def _draw(
    program: Program, outer: Named, x: Hidden, start: Int[Array, "rows"], length: Int[Array, "rows"], draws: Draws
) -> tuple[Int[Array, "rows"], Float[Array, "rows"]]:
    a, rows = program.architecture, jnp.arange(len(x))
    last = rms_norm(x[rows, jnp.maximum(length - 1, 0)], outer["final_norm"], a.norm_epsilon)
    logits = policy_logits(last, outer[head_name(a)], draws.temperature[:, None], program.valid_ids)
    logprobs = jax.nn.log_softmax(logits)
    # A draw depends on the request's seed and the token's position, never on the batch around it.
    keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(draws.seed, impl="threefry2x32"), start + length)
    tokens = jax.vmap(jax.random.categorical)(keys, logprobs)
    return tokens, logprobs[rows, tokens]
