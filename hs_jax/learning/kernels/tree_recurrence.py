"""The gated delta rule over a forest whose branches begin at the borders of chunks.

A chunk starts from the state that its parent chunk left, and the convolution reaches back into that chunk's last
tokens. So a shared prefix is computed once, and the gradients of all its branches add up in it. Over a mesh it is
laid out as tree attention is: each device has whole rows, for some of the heads.
"""

import functools

import jax
import jax.numpy as jnp
from jax.lax import Precision
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from hs_jax.learning.model import delta_rule
from hs_jax.learning.model.delta_rule import Signals, State, Transition
from hs_jax.learning.model.remat import keepable
from hs_jax.learning.model.sharding import sharding_for

Parents = Int[Array, "chunks"]  # Each stands before its children. A root has -1.


def tree_recurrence(
    signals: Signals,
    filters: Float[Array, "key_heads channels taps"],
    chunk_parent: Int[Array, "rows chunks"],
    key_width: int,
    mesh: Mesh,
) -> Float[Array, "rows tokens value_heads value_width"]:
    heads = sharding_for(mesh, ("rows", "tokens", "heads", None), signals.channels.shape).spec
    parts = mesh.shape["sequence"] if heads[1] else 1
    one_row = _head_by_head if mesh.devices.flat[0].platform == "cpu" else all_heads

    def on_one_device(signals: Signals, filters: Array, chunk_parent: Array) -> Array:
        if parts > 1:
            signals = jax.lax.all_to_all(signals, "sequence", split_axis=2, concat_axis=1, tiled=True)
            filters = filters.reshape(parts, -1, *filters.shape[1:])[jax.lax.axis_index("sequence")]
        rows = zip(*signals, chunk_parent, strict=True)
        out = jnp.stack([one_row(Signals(*row), filters, parent, key_width) for *row, parent in rows])
        return jax.lax.all_to_all(out, "sequence", split_axis=1, concat_axis=2, tiled=True) if parts > 1 else out

    specs = (heads, jax.P(heads[2]), jax.P(heads[0]))
    return jax.shard_map(on_one_device, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)(
        signals, filters, chunk_parent
    )


def _head_by_head(signals: Signals, filters: Array, parent: Parents, key_width: int) -> Array:
    """One key head's arrays fit a CPU's cache, forward and backward. An accelerator needs them all to keep busy."""

    @jax.checkpoint
    def one_head(head: tuple[Signals, Array]) -> Array:
        return all_heads(Signals(*(x[:, None] for x in head[0])), head[1][None], parent, key_width)

    out = jax.lax.map(one_head, (Signals(*(x.swapaxes(0, 1) for x in signals)), filters)).swapaxes(0, 1)
    return keepable(out.reshape(len(out), -1, out.shape[-1]), "attention")


def all_heads(
    signals: Signals, filters: Array, parent: Parents, key_width: int
) -> Float[Array, "tokens value_heads value_width"]:
    (tokens, *_), dtype, taps = signals.channels.shape, signals.channels.dtype, filters.shape[-1]
    chunks, precision = (
        Signals(*(x.reshape(len(parent), -1, *x.shape[1:]) for x in signals)),
        delta_rule.precision_for(dtype),
    )
    length = tokens // len(parent)

    ancestors = _of_parents(chunks.channels[:, length - taps + 1 :].astype(jnp.float32), parent)
    line = jnp.concatenate([ancestors, chunks.channels], axis=1)
    convolved = delta_rule.convolve([line[:, tap : tap + length] for tap in range(taps)], filters)
    transitions, readouts = delta_rule.chunk_terms(chunks._replace(channels=convolved), key_width, precision)
    out = delta_rule.read(_states_before(transitions, parent, precision), transitions, readouts, precision)
    return out.astype(dtype).reshape(tokens, -1, out.shape[-1])


def _of_parents(x: Float[Array, "chunks ..."], parent: Parents) -> Float[Array, "chunks ..."]:
    """Zeros for a root."""
    return x.at[parent].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _states_before(chunks: Transition, parent: Parents, precision: Precision) -> State:
    """Autodiff would add up a whole stack of states for each chunk, so the backward pass is written out."""
    return _forward(chunks, parent, precision)[0]


def _forward(
    chunks: Transition, parent: Parents, precision: Precision
) -> tuple[State, tuple[Transition, Array, State]]:
    def fill(index: Array, before: State) -> State:
        above = jnp.maximum(parent[index], 0)
        state = delta_rule.advance(before[above], Transition(*(x[above] for x in chunks)), precision)
        return before.at[index].set(jnp.where(parent[index] < 0, 0, state))

    shape = (*chunks.keys.shape[:-2], chunks.keys.shape[-1], chunks.values.shape[-1])
    before = jax.lax.fori_loop(1, len(parent), fill, jnp.zeros(shape))
    return before, (chunks, parent, before)


def _backward(precision: Precision, saved: tuple[Transition, Array, State], d_before: State) -> tuple[Transition, None]:
    chunks, parent, before = saved

    def pass_up(done: Array, d_after: State) -> State:
        """From the last chunk on, so that all its children have added theirs."""
        index = len(parent) - 1 - done
        chunk, above = Transition(*(x[index] for x in chunks)), jnp.maximum(parent[index], 0)
        _, pull_back = jax.vjp(lambda state: delta_rule.advance(state, chunk, precision), before[index])
        whole = d_before[index] + pull_back(d_after[index])[0]
        return d_after.at[above].set(d_after[above] + jnp.where(parent[index] < 0, 0, whole))

    d_after = jax.lax.fori_loop(0, len(parent) - 1, pass_up, jnp.zeros_like(before))
    _, pull_back = jax.vjp(lambda chunks: delta_rule.advance(before, chunks, precision), chunks)
    return pull_back(d_after)[0], None


_states_before.defvjp(_forward, _backward)
