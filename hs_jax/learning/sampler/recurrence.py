"""A recurrent layer's part of a step: each request's state is read from a slot, advanced, and written to a slot."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from hs_jax.learning.model import delta_rule
from hs_jax.learning.model.delta_rule import Signals, State
from hs_jax.learning.model.layer import Heads
from hs_jax.learning.model.sharding import sharding_for


class Slots(NamedTuple):
    """Of one layer, in float32."""

    states: State
    tails: Float[Array, "slots key_heads taps-1 channels"]  # The convolution's last inputs.


class StatePlan(NamedTuple):
    """The same for all layers. Padding reads the blank slot, and writes past the last."""

    read: Sequence[Int[Array, "rows"]]  # For each kind of row, the slots of its states.
    write: Sequence[Int[Array, "rows"]]
    # These two index the requests' tails, followed by the step's tokens.
    window: Int[Array, "tokens taps"]
    tail: Int[Array, "batch taps-1"]
    source: Int[Array, "batch"]  # For each request, the slots of its tail.
    target: Int[Array, "batch"]


def recur(
    mesh: Mesh,
    in_turn: bool,
    plan: StatePlan,
    members: Sequence[Int[Array, "rows span"]],
    slots: Slots,
    signals: Signals,
    filters: Float[Array, "key_heads channels taps"],
) -> tuple[Heads, Slots]:
    """Runs always go in turn, since one may continue another. Single tokens do with `in_turn`, and else all at once."""

    def on_one_device(
        plan: StatePlan, members: Sequence[Array], slots: Slots, signals: Signals, filters: Array
    ) -> tuple[Heads, Slots]:
        signals, states = Signals(*(x[0] for x in signals)), slots.states
        tails = slots.tails[plan.source].swapaxes(1, 2)
        line = jnp.concatenate([tails.reshape(-1, *tails.shape[2:]), signals.channels])
        tails = slots.tails.at[plan.target].set(line[plan.tail].swapaxes(1, 2), mode="drop")
        convolved = signals._replace(channels=delta_rule.convolve([line[tap] for tap in plan.window.T], filters))

        out = jnp.zeros((*signals.beta.shape, states.shape[-1]), signals.channels.dtype)
        for tokens, read, write in zip(members, plan.read, plan.write, strict=True):
            rows = Signals(*(x.at[tokens].get(mode="fill", fill_value=0) for x in convolved))
            # Only a CPU skips the rows of padding: a GPU would ask the host, for each row, whether to go on.
            real = jnp.sum(write < len(states)) if mesh.devices.flat[0].platform == "cpu" else len(write)
            turns = real if in_turn or tokens.shape[1] > 1 else None
            states, outputs = _advance(states, rows, read, write, out.dtype, turns)
            out = out.at[tokens].set(outputs.astype(out.dtype), mode="drop")
        return out.reshape(1, len(out), -1, out.shape[-1]), Slots(states, tails)

    heads = sharding_for(mesh, (None, None, "heads", None), signals.channels.shape).spec
    by_slot = jax.P(None, heads[2])
    specs = (jax.P(), jax.P(), by_slot, heads, jax.P(heads[2]))
    return jax.shard_map(on_one_device, mesh=mesh, in_specs=specs, out_specs=(heads, by_slot), check_vma=False)(
        plan, members, slots, signals, filters
    )


def _advance(
    states: State,
    rows: Signals,
    read: Int[Array, "rows"],
    write: Int[Array, "rows"],
    dtype: jnp.dtype,
    turns: Array | int | None,
) -> tuple[State, Float[Array, "rows span key_heads group value_width"]]:
    """The first `turns` rows one after another, or else all at once."""
    precision = delta_rule.precision_for(dtype)
    transitions, readouts = delta_rule.chunk_terms(rows, states.shape[-2], precision)

    def take(some: Array | slice, states: State) -> tuple[State, Array]:
        before, (transition, readout) = states[read[some]], jax.tree.map(lambda x: x[some], (transitions, readouts))
        results = (
            delta_rule.advance(before, transition, precision),
            delta_rule.read(before, transition, readout, precision),
        )
        after, out = jax.lax.optimization_barrier(results)  # Else XLA may copy all slots, to read one after the write.
        return states.at[write[some]].set(after, mode="drop"), out

    def take_one(row: Array, carried: tuple[State, Array]) -> tuple[State, Array]:
        states, out = take(row, carried[0])
        return states, carried[1].at[row].set(out)

    if turns is None:
        return take(slice(None), states)
    return jax.lax.fori_loop(0, turns, take_one, (states, jnp.zeros((*rows.beta.shape, states.shape[-1]))))
