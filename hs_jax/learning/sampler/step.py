"""The engine's step: run a line of tokens over the paged cache, and sample after some of them.

The layers are never a scan, under which XLA would copy each layer's weights out of their stack in every step. That
takes about as long as to use them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt32

from hs_jax.learning.model.architecture import Architecture
from hs_jax.learning.model.decoder import Hidden, Layer, embed
from hs_jax.learning.model.ops import policy_logits, rms_norm, rope_table
from hs_jax.learning.model.sharding import constrain
from hs_jax.learning.model.weights import head_name
from hs_jax.learning.sampler.attention import CACHE_AXES, Cache, PagePlan, Rows, attend
from hs_jax.learning.sampler.kernels import SamplerKernels
from hs_jax.learning.sampler.pages import PAGE_TOKENS

Named = dict[str, Array]


class Weights(NamedTuple):
    layers: list[Named]
    outer: Named


class Program(NamedTuple):
    architecture: Architecture
    mesh: Mesh
    valid_ids: int
    kernels: SamplerKernels
    layers_per_launch: int


class StepInputs(NamedTuple):
    tokens: Int[Array, "tokens"]
    positions: Int[Array, "tokens"]  # -1 for padding.
    sequence: Int[Array, "tokens"]  # Each token's row of the page table.
    page_table: Int[Array, "batch table"]
    members: list[Int[Array, "rows span"]]  # For each kind of row, the index of its tokens, or one past the last.
    last: Int[Array, "batch"]  # The index of each token that a draw follows.


class Draws(NamedTuple):
    position: Int[Array, "draws"]
    temperature: Float[Array, "draws"]
    seed: UInt32[Array, "draws 2"]


def sample_step(
    program: Program,
    weights: Weights,
    caches: list[Cache],
    inputs: StepInputs,
    draws: Draws,
    launch: Callable[..., Any] = lambda function, *arguments: function(*arguments),
) -> tuple[list[Cache], Int[Array, "draws"], Float[Array, "draws"]]:
    """Consumes each layer's cache. Gives them with the tokens in, and the drawn tokens with their log-probabilities."""
    (x, rope, plan), filled = launch(begin, program, weights.outer, inputs), []
    for first in range(0, len(caches), program.layers_per_launch):
        some = slice(first, first + program.layers_per_launch)
        x, written = launch(run_layers, program, weights.layers[some], x, rope, plan, caches[some])
        filled += written
    hidden = launch(finish, program, weights.outer, x, inputs.last)
    tokens, logprobs = launch(draw, program, weights.outer, hidden, draws)
    return filled, tokens, logprobs


@functools.partial(jax.jit, static_argnames="program")
def begin(program: Program, outer: Named, inputs: StepInputs) -> tuple[Hidden, Array, PagePlan]:
    tokens, positions, sequence, table, members, _ = inputs
    x = embed(outer["embedding"], tokens[None], program.mesh)
    page = table[sequence, positions // PAGE_TOKENS]
    slot = jnp.where(positions < 0, PAGE_TOKENS, positions % PAGE_TOKENS)
    rows = [Rows(table[sequence[m[:, 0]]], positions.at[m].get(mode="fill", fill_value=-1)) for m in members]
    plan = PagePlan(page, slot, members, [program.kernels.reader.plan(some) for some in rows])
    return _replicated((x, rope_table(positions[None], program.architecture), plan), program.mesh)


@functools.partial(jax.jit, static_argnames="program", donate_argnames="caches")
def run_layers(
    program: Program, layers: list[Named], x: Hidden, rope: Array, plan: PagePlan, caches: list[Cache]
) -> tuple[Hidden, list[Cache]]:
    filled = []
    for weights, cache in zip(layers, caches, strict=True):
        x, cache = _run_layer(program, weights, x, rope, plan, cache)
        filled.append(cache)
    return x, filled


@functools.partial(jax.jit, static_argnames="program")  # So that it is traced once for all layers.
def _run_layer(
    program: Program, weights: Named, x: Hidden, rope: Array, plan: PagePlan, cache: Cache
) -> tuple[Hidden, Cache]:
    mesh, (reader, grouped_matmul) = program.mesh, program.kernels
    over_cache = functools.partial(attend, reader, mesh, plan, cache)
    x, cache = Layer(program.architecture, weights)(x, rope, over_cache, mesh, grouped_matmul)
    return _replicated(x, mesh), Cache(*(constrain(pages, mesh, *CACHE_AXES) for pages in cache))


@functools.partial(jax.jit, static_argnames="program")
def finish(program: Program, outer: Named, x: Hidden, last: Int[Array, "batch"]) -> Float[Array, "batch width"]:
    """Its shape is the same for all steps, so that `draw` is not compiled again for each."""
    return _replicated(rms_norm(x[0, last], outer["final_norm"], program.architecture.norm_epsilon), program.mesh)


@functools.partial(jax.jit, static_argnames="program")
def draw(
    program: Program, outer: Named, hidden: Float[Array, "batch width"], draws: Draws
) -> tuple[Int[Array, "draws"], Float[Array, "draws"]]:
    head, count = outer[head_name(program.architecture)], len(draws.seed)
    logprobs = jax.nn.log_softmax(policy_logits(hidden[:count], head, draws.temperature[:, None], program.valid_ids))
    # A draw depends on the request's seed and the token's position, never on the batch around it.
    keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(draws.seed, impl="threefry2x32"), draws.position)
    tokens = jax.vmap(categorical)(keys, logprobs)
    return tokens, logprobs[jnp.arange(count), tokens]


def categorical(key: Array, logprobs: Float[Array, "vocabulary"]) -> Int[Array, ""]:
    """The draw of `jax.random.categorical`, without its `argmax`, which takes a CPU twice as long as all the rest."""
    noisy, ids = logprobs + jax.random.gumbel(key, logprobs.shape), jnp.arange(len(logprobs))
    return jnp.where(noisy == noisy.max(), ids, len(ids)).min()


def _replicated(arrays: Any, mesh: Mesh) -> Any:
    return jax.tree.map(lambda array: constrain(array, mesh, *[None] * array.ndim), arrays)
