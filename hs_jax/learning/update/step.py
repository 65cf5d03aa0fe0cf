"""One training step: Python loops over epochs, minibatches and micro-batches."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hs_jax.core.trajectory.routes import UNROUTED
from hs_jax.learning.model.decoder import Decoder
from hs_jax.learning.model.sharding import rows_per_batch, sharding_for
from hs_jax.learning.update.batch import Batch
from hs_jax.learning.update.forward import Policy, score_rows
from hs_jax.learning.update.measures import (
    Metrics,
    Trained,
    critic_metrics,
    gap_metrics,
    packing_metrics,
    policy_metrics,
    route_metrics,
)
from hs_jax.learning.update.packing import pack
from hs_jax.learning.update.paths import Path
from hs_jax.learning.update.programs import Update
from hs_jax.learning.update.rows import Rows, blank_targets, row_form
from hs_jax.learning.update.state import Gradients, TrainState, shardings_of, zeros_like


def score(update: Update, params: Decoder, rows: Rows) -> Any:
    """Waits, so that only one micro-batch's activations are alive at a time."""
    plain = rows._replace(old_logprob=None, reference_logprob=None)  # One program serves every caller.
    return jax.device_get(update.score(params, update.place(plain)))


def compile_ahead(update: Update, params: Decoder, rows: Rows, scored: Sequence[Any], trained: Sequence[Rows]) -> None:
    """Compiles `score` on `rows` for each of the models `scored`, and `accumulate` for each of the rows `trained`."""
    for model in scored:
        update.score.lower(model, update.place(rows)).compile()
    for filled in trained:
        update.accumulate.lower(params.trained_weights(), params, update.place(filled), np.float32(1)).compile()


def sequence_logprobs(
    params: Decoder, tokens: Sequence[int], update: Update, policy: Policy, length: int
) -> list[float]:
    """Of each token after the first, in a row of `length`, and under `policy` in place of the update's own."""
    ids, count = np.array(tokens, np.int32), len(tokens) - 1
    targets = blank_targets(count)._replace(
        source=np.arange(count, dtype=np.int32), token=ids[1:], weight=np.ones(count, np.float32)
    )
    form = row_form(params.architecture)
    (rows,) = pack([Path(ids[:-1], targets)], [length], rows_per_batch(policy.mesh), form).micro_batches
    scores = jax.jit(score_rows, static_argnums=2, out_shardings=sharding_for(policy.mesh, (), ()))
    return jax.device_get(scores(params, update.place(rows), policy).logprob)[0, :count].tolist()


def with_logprobs(batch: Batch, column: str, update: Update, params: Decoder) -> Batch:
    """Fills `old_logprob` or `reference_logprob`. The reference is another model, and chooses its own experts."""

    def logprob(rows: Rows) -> Any:
        if column == "reference_logprob" and rows.routes is not None:
            rows = rows._replace(routes=np.full(rows.routes.shape, UNROUTED, rows.routes.dtype))
        return score(update, params, rows).logprob

    scored = [rows._replace(**{column: logprob(rows)}) for rows in batch.packed.micro_batches]
    return dataclasses.replace(batch, packed=batch.packed._replace(micro_batches=scored))


def batch_gradient(update: Update, params: Decoder, batch: Batch) -> tuple[Gradients, list[Any]]:
    grads, stats = zeros_like(params.trained_weights()), []
    for rows in batch.packed.micro_batches:
        grads, token_stats = update.accumulate(grads, params, update.place(rows), np.float32(batch.denominator))
        stats.append(jax.device_get(token_stats))
    return grads, stats


def policy_step(
    update: Update, state: TrainState, batches: Sequence[Batch], epochs: int = 1, reference: Decoder | None = None
) -> tuple[TrainState, Metrics]:
    """Consumes `state`."""
    if reference is not None:
        batches = [with_logprobs(batch, "reference_logprob", update, reference) for batch in batches]
    # The ratio is to the weights before the step, which only the first update has without a pass of its own.
    batches = [
        with_logprobs(batch, "old_logprob", update, state.params) if number or epochs > 1 else batch
        for number, batch in enumerate(batches)
    ]
    state, updates = _train(update, state, [*batches] * epochs)
    return state, policy_metrics(updates, len(batches)) | packing_metrics(batches)


def critic_step(
    update: Update, state: TrainState, batches: Sequence[Batch], epochs: int = 1
) -> tuple[TrainState, Metrics]:
    """Consumes `state`."""
    state, updates = _train(update, state, [*batches] * epochs)
    return state, critic_metrics(updates)


def idle_step(update: Update, params: Decoder, batches: Sequence[Batch]) -> Metrics:
    """The policy's metrics while only the critic trains. One micro-batch is scored, for the gap."""
    first = [rows for batch in batches for rows in batch.packed.micro_batches][:1]
    scores = [score(update, params, rows) for rows in first]
    gap = gap_metrics(first, [part.logprob for part in scores]) | route_metrics(scores)
    return policy_metrics([], 0) | gap | packing_metrics(batches)


def _train(update: Update, state: TrainState, batches: Sequence[Batch]) -> tuple[TrainState, list[Trained]]:
    updates = []
    for batch in batches:
        grads, token_stats = batch_gradient(update, state.params, batch)
        # Offloaded moments come to the devices only now, when the activations are gone.
        state, stats = update.apply(_moved(state, update.state_on_device), grads)
        del grads
        state = _moved(state, update.state)
        updates.append(Trained(batch, token_stats, jax.device_get(stats)))
    return state, updates


def _moved(state: TrainState, like: TrainState) -> TrainState:
    return state._replace(adam=jax.device_put(state.adam, shardings_of(like.adam)))
