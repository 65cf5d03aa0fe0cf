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

from hs_jax.learning.kernels.repeatable import compiler_options
from hs_jax.learning.model.architecture import Architecture
from hs_jax.learning.model.decoder import embed, with_patches
from hs_jax.learning.model.layer import Hidden, Layer, Surroundings, run_layer
from hs_jax.learning.model.ops import policy_logits, rms_norm, rope_table
from hs_jax.learning.model.sharding import constrain
from hs_jax.learning.model.weights import head_name
from hs_jax.learning.sampler.attention import Cache, PagePlan, Rows, attend, cache_axes
from hs_jax.learning.sampler.kernels import SamplerKernels
from hs_jax.learning.sampler.pages import PAGE_TOKENS
from hs_jax.learning.sampler.recurrence import Slots, StatePlan, recur

Named = dict[str, Array]
Plans = tuple[PagePlan, StatePlan | None]


class Weights(NamedTuple):
    layers: list[Layer]
    outer: Named


class Program(NamedTuple):
    architecture: Architecture
    mesh: Mesh
    valid_ids: int
    kernels: SamplerKernels
    layers_per_launch: int
    in_turn: bool = True  # Whether a recurrent layer takes single tokens one after another.
    records_routes: bool = False
    deterministic: bool = False


class StepInputs(NamedTuple):
    tokens: Int[Array, "tokens"]
    positions: Int[Array, "tokens"]  # -1 for padding.
    sequence: Int[Array, "tokens"]  # Each token's row of the page table.
    page_table: Int[Array, "batch table"]
    members: list[Int[Array, "rows span"]]  # For each kind of row, the index of its tokens, or one past the last.
    last: Int[Array, "batch"]  # The index of each token that a draw follows.
    states: StatePlan | None = None
    rotary: Int[Array, "tokens 3"] | None = None  # The positions for rope, where images have moved them.
    patches: Float[Array, "tokens width"] | None = None


class Draws(NamedTuple):
    position: Int[Array, "draws"]
    temperature: Float[Array, "draws"]
    seed: UInt32[Array, "draws 2"]


class Drawn(NamedTuple):
    tokens: Int[Array, "draws"]
    logprobs: Float[Array, "draws"]
    routes: list[Int[Array, "launch_layers tokens per_token"]]  # Empty unless they are recorded.


@functools.cache
def jitted(part: Callable[..., Any], mesh: Mesh, deterministic: bool) -> Any:
    """Of `begin`, `run_layers`, `finish` or `draw`."""
    donated, options = ["caches"] if part is run_layers else [], compiler_options(mesh, deterministic)
    return jax.jit(part, static_argnames="program", donate_argnames=donated, compiler_options=options)


def _run(part: Callable[..., Any], program: Program, *arguments: Any) -> Any:
    return jitted(part, program.mesh, program.deterministic)(program, *arguments)


def sample_step(
    program: Program,
    weights: Weights,
    caches: list[Cache | Slots],
    inputs: StepInputs,
    draws: Draws,
    launch: Callable[..., Any] = _run,
) -> tuple[list[Cache | Slots], Drawn]:
    """Consumes each layer's cache, and gives it back with the tokens in."""
    (x, rope, plans), filled, routes = launch(begin, program, weights.outer, inputs), [], []
    for first in range(0, len(caches), program.layers_per_launch):
        some = slice(first, first + program.layers_per_launch)
        x, written, chosen = launch(run_layers, program, weights.layers[some], x, rope, plans, caches[some])
        filled += written
        routes += chosen
    hidden = launch(finish, program, weights.outer, x, inputs.last)
    tokens, logprobs = launch(draw, program, weights.outer, hidden, draws)
    return filled, Drawn(tokens, logprobs, routes)


def compile_step(
    program: Program, weights: Weights, caches: list[Cache | Slots], inputs: StepInputs, draws: Draws
) -> None:
    """The layers are not run, so the caches stay as they are."""

    def launch(part: Callable[..., Any], *arguments: Any) -> Any:
        if part is not run_layers:
            return _run(part, *arguments)
        jitted(part, program.mesh, program.deterministic).lower(*arguments).compile()
        return arguments[2], [], []

    sample_step(program, weights, caches, inputs, draws, launch)


def begin(program: Program, outer: Named, inputs: StepInputs) -> tuple[Hidden, Array, Plans]:
    tokens, positions, sequence, table, members, _, states, rotary, patches = inputs
    x = with_patches(embed(outer["embedding"], tokens[None], program.mesh), tokens[None], patches)
    rope = rope_table((positions if rotary is None else rotary)[None], program.architecture)
    page = table[sequence, positions // PAGE_TOKENS]
    slot = jnp.where(positions < 0, PAGE_TOKENS, positions % PAGE_TOKENS)
    rows = [Rows(table[sequence[m[:, 0]]], positions.at[m].get(mode="fill", fill_value=-1)) for m in members]
    plan = PagePlan(page, slot, members, [program.kernels.reader.plan(some) for some in rows])
    return _replicated((x, rope, (plan, states)), program.mesh)


def run_layers(
    program: Program, layers: list[Layer], x: Hidden, rope: Array, plans: Plans, caches: list[Cache | Slots]
) -> tuple[Hidden, list[Cache | Slots], list[Array]]:
    filled, routes = [], []
    for layer, cache in zip(layers, caches, strict=True):
        x, cache, chosen = _run_layer(program, layer, x, rope, plans, cache)
        filled.append(cache)
        routes.append(chosen)
    return x, filled, [_replicated(jnp.concatenate(routes), program.mesh)] if program.records_routes else []


@functools.partial(jax.jit, static_argnames="program")  # So that it is traced once for all layers of a kind.
def _run_layer(
    program: Program, layer: Layer, x: Hidden, rope: Array, plans: Any, cache: Any
) -> tuple[Hidden, Cache | Slots, Any]:
    mesh, (reader, grouped_matmul), (pages, states) = program.mesh, program.kernels, plans
    over_pages = functools.partial(attend, reader, mesh, pages, cache)
    over_slots = functools.partial(recur, mesh, program.in_turn, states, pages.members, cache)
    around = Surroundings(mesh, rope, over_pages, over_slots, grouped_matmul)
    x, cache, chosen = run_layer(program.architecture, layer, x, around)
    return _replicated(x, mesh), jax.tree.map(lambda part: constrain(part, mesh, *cache_axes(part.ndim)), cache), chosen


def finish(program: Program, outer: Named, x: Hidden, last: Int[Array, "batch"]) -> Float[Array, "batch width"]:
    """Its shape is the same for all steps, so that `draw` is not compiled again for each."""
    a = program.architecture
    return _replicated(rms_norm(x[0, last], outer["final_norm"], a.norm_epsilon, a.norm_offset), program.mesh)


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
