"""The update of a policy or a critic as three jitted functions: `score`, `accumulate` and `apply`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float

from hs_jax.core.settings import OptimizerSettings
from hs_jax.learning.kernels.repeatable import compiler_options
from hs_jax.learning.model.architecture import Architecture
from hs_jax.learning.model.decoder import Decoder
from hs_jax.learning.model.sharding import rows_per_batch, sharding_for
from hs_jax.learning.update.forward import Policy, score_rows, value_rows
from hs_jax.learning.update.objective import Objective
from hs_jax.learning.update.rows import Rows
from hs_jax.learning.update.sketch import Coordinates, sketch
from hs_jax.learning.update.state import Gradients, TrainState, abstract_state, shardings_of
from hs_jax.learning.vision.encoder import Encoder


class StepStats(NamedTuple):
    gradient_norm: Float[Array, ""]  # Before clipping.
    learning_rate: Float[Array, ""]
    applied: Bool[Array, ""]
    sketch: Float[Array, "size"]  # Before clipping too. Empty unless a scheduler wants it.


class Update(NamedTuple):
    """`accumulate` consumes its gradients, and `apply` its state. What they measure reaches every host whole."""

    score: jax.stages.Wrapped  # (params, rows) to scores or values
    accumulate: jax.stages.Wrapped  # (gradients, params, rows, denominator) to (gradients, stats of each token)
    apply: jax.stages.Wrapped  # (state, gradients) to (state, StepStats), with the state as `state_on_device`
    state: TrainState  # Abstract, as it is kept between updates.
    state_on_device: TrainState
    rows: NamedSharding
    encoder: Encoder | None = None

    def place(self, rows: Rows) -> Rows:
        """Every host has all the rows, and hands its own devices theirs."""
        arrays = rows._replace(images=())
        placed = jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, self.rows, x.__getitem__), arrays)
        if not rows.images:
            return placed
        shape = (*rows.token.shape, self.state.params.architecture.width)
        patches = jax.make_array_from_callback(shape, self.rows, functools.partial(self._patches, rows))
        return placed._replace(patches=patches)

    def _patches(self, rows: Rows, index: Any) -> Float[np.ndarray, "rows tokens width"]:
        """Of one device's rows."""
        assert self.encoder, "Only a model that sees is given images."
        patches = np.zeros((*rows.token[index[0]].shape, self.state.params.architecture.width), self.encoder.dtype)
        for row, shown in zip(patches, rows.images[index[0]], strict=True):
            for image, places, skipped in shown:
                row[places] = self.encoder(image)[skipped : skipped + len(places)]
        return patches


def accumulate(
    grads: Gradients,
    params: Decoder,
    rows: Rows,
    denominator: Float[Array, ""],
    forward: Callable[[Decoder, Rows], Any],
    objective: Objective,
) -> tuple[Gradients, Any]:
    def loss(trained: Gradients) -> tuple[Float[Array, ""], Any]:
        return objective(forward(params.with_weights(trained), rows), rows, denominator)

    new, stats = jax.grad(loss, has_aux=True)(params.trained_weights())
    return jax.tree.map(jnp.add, grads, new), stats


def learning_rate(step: Array | int, settings: OptimizerSettings) -> Float[Array, ""]:
    """A linear warm-up, times a cosine that falls to a tenth at `decay_steps`. Steps count from 1."""
    warmup = jnp.minimum(1, step / max(settings.warmup_steps, 1))
    decay = optax.cosine_decay_schedule(1.0, settings.decay_steps, alpha=0.1)(step) if settings.decay_steps else 1
    return settings.learning_rate * warmup * decay


def apply(
    state: TrainState, grads: Gradients, settings: OptimizerSettings, sketched: Coordinates
) -> tuple[TrainState, StepStats]:
    """AdamW after clipping by global norm. A gradient that is not finite leaves the whole state as it was."""
    norm, weights = optax.tree.norm(grads), state.params.trained_weights()
    clipped, _ = optax.clip_by_global_norm(settings.clip_norm).update(grads, optax.EmptyState())
    directions, adam = optax.scale_by_adam(settings.b1, settings.b2).update(clipped, state.adam)
    rate = learning_rate(adam.count, settings)
    moved = jax.tree.map(lambda w, d: w - rate * (d + settings.weight_decay * w), weights, directions)

    finite = jnp.isfinite(norm)
    weights, adam = jax.tree.map(lambda new, old: jnp.where(finite, new, old), (moved, adam), (weights, state.adam))
    stats = StepStats(norm, rate, finite, sketch(grads, sketched))
    return TrainState(state.params.with_weights(weights), adam), stats


def make_update(
    architecture: Architecture,
    policy: Policy,
    objective: Objective,
    optimizer: OptimizerSettings,
    sketched: Coordinates | None = None,
) -> Update:
    kept, on_device = (abstract_state(architecture, policy.mesh, policy.dtype, x) for x in (optimizer.offload, False))
    state, whole = shardings_of(on_device), sharding_for(policy.mesh, (), ())
    params, grads = state.params, state.params.trained_weights()
    rows = sharding_for(policy.mesh, ("rows",), (rows_per_batch(policy.mesh),))
    forward = functools.partial(value_rows if architecture.critic else score_rows, policy=policy)
    jit = functools.partial(jax.jit, compiler_options=compiler_options(policy.mesh, policy.deterministic))
    return Update(
        score=jit(forward, in_shardings=(params, rows), out_shardings=whole),
        accumulate=jit(
            functools.partial(accumulate, forward=forward, objective=objective),
            in_shardings=(grads, params, rows, whole),
            out_shardings=(grads, whole),
            donate_argnums=0,
        ),
        apply=jit(
            functools.partial(apply, settings=optimizer, sketched=sketched or {}),
            in_shardings=(state, grads),
            out_shardings=(state, whole),
            donate_argnums=0,
        ),
        state=kept,
        state_on_device=on_device,
        rows=rows,
    )
