"""The update as three jitted functions: `score`, `accumulate` and `apply`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from hs_jax.learn.logprobs import Policy, Scores, score_rows
from hs_jax.learn.objective import Objective, TokenStats
from hs_jax.learn.rows import Rows
from hs_jax.learn.state import TrainState, abstract_state
from hs_jax.model.architecture import Architecture
from hs_jax.model.decoder import Decoder
from hs_jax.model.sharding import rows_per_batch, sharding_for
from hs_jax.settings import OptimizerSettings


class StepStats(NamedTuple):
    gradient_norm: Float[Array, ""]  # Before clipping.
    learning_rate: Float[Array, ""]
    applied: Bool[Array, ""]


class Update(NamedTuple):
    """`accumulate` consumes its gradients, and `apply` its state."""

    score: Callable[[Decoder, Rows], Scores]
    accumulate: Callable[[Decoder, Decoder, Rows, Any], tuple[Decoder, TokenStats]]
    apply: Callable[[TrainState, Decoder], tuple[TrainState, StepStats]]


def accumulate(
    grads: Decoder, params: Decoder, rows: Rows, denominator: Float[Array, ""], policy: Policy, objective: Objective
) -> tuple[Decoder, TokenStats]:
    def loss(params: Decoder) -> tuple[Float[Array, ""], TokenStats]:
        return objective(score_rows(params, rows, policy), rows, denominator)

    new, stats = jax.grad(loss, has_aux=True)(params)
    return jax.tree.map(jnp.add, grads, new), stats


def learning_rate(step: Array | int, settings: OptimizerSettings) -> Float[Array, ""]:
    """A linear warm-up, times a cosine that falls to a tenth at `decay_steps`. Steps count from 1."""
    warmup = jnp.minimum(1, step / max(settings.warmup_steps, 1))
    decay = optax.cosine_decay_schedule(1.0, settings.decay_steps, alpha=0.1)(step) if settings.decay_steps else 1
    return settings.learning_rate * warmup * decay


def apply(state: TrainState, grads: Decoder, settings: OptimizerSettings) -> tuple[TrainState, StepStats]:
    """AdamW after clipping by global norm. A gradient that is not finite leaves the whole state as it was."""
    norm = optax.tree.norm(grads)
    clipped, _ = optax.clip_by_global_norm(settings.clip_norm).update(grads, optax.EmptyState())
    directions, adam = optax.scale_by_adam(settings.b1, settings.b2).update(clipped, state.adam)
    rate = learning_rate(adam.count, settings)
    params = jax.tree.map(lambda p, d: p - rate * (d + settings.weight_decay * p), state.params, directions)

    finite = jnp.isfinite(norm)
    state = jax.tree.map(lambda new, old: jnp.where(finite, new, old), TrainState(params, adam), state)
    return state, StepStats(norm, rate, finite)


def make_update(
    architecture: Architecture, policy: Policy, objective: Objective, optimizer: OptimizerSettings
) -> Update:
    state = jax.tree.map(lambda leaf: leaf.sharding, abstract_state(architecture, policy.mesh))
    params, whole = state.params, sharding_for(policy.mesh, (), ())
    rows = sharding_for(policy.mesh, ("rows",), (rows_per_batch(policy.mesh),))
    return Update(
        score=jax.jit(functools.partial(score_rows, policy=policy), in_shardings=(params, rows), out_shardings=rows),
        accumulate=jax.jit(
            functools.partial(accumulate, policy=policy, objective=objective),
            in_shardings=(params, params, rows, whole),
            out_shardings=(params, rows),
            donate_argnums=0,
        ),
        apply=jax.jit(
            functools.partial(apply, settings=optimizer),
            in_shardings=(state, params),
            out_shardings=(state, whole),
            donate_argnums=0,
        ),
    )
