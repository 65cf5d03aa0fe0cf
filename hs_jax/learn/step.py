"""One optimiser step: a Python loop over micro-batches, and what it measured."""

from collections.abc import Sequence

import jax
import numpy as np

from hs_jax.learn.batch import Batch
from hs_jax.learn.objective import TokenStats
from hs_jax.learn.state import TrainState, zeros_like
from hs_jax.learn.update import Update
from hs_jax.model.decoder import Decoder

Metrics = dict[str, float | int | bool | None]


def batch_gradient(
    update: Update, params: Decoder, batch: Batch, reference: Decoder | None = None
) -> tuple[Decoder, list[TokenStats]]:
    grads, stats = zeros_like(params), []
    for rows in batch.packed.micro_batches:
        if reference is not None:
            rows = rows._replace(reference_logprob=update.score(reference, rows).logprob)
        grads, token_stats = update.accumulate(grads, params, rows, np.float32(batch.denominator))
        # Waits, so that only one micro-batch's activations are alive at a time.
        stats.append(jax.device_get(token_stats))
    return grads, stats


def train_step(
    update: Update, state: TrainState, batch: Batch, reference: Decoder | None = None
) -> tuple[TrainState, Metrics]:
    """Consumes `state`."""
    grads, stats = batch_gradient(update, state.params, batch, reference)
    state, step = update.apply(state, grads)
    packed = batch.packed
    return state, {
        **_token_metrics(batch, stats, has_reference=reference is not None),
        "gradient_norm": float(step.gradient_norm),
        "learning_rate": float(step.learning_rate),
        "update_skipped": not step.applied,
        "tokens_trained": batch.denominator,
        "tokens_flat": packed.flat_tokens,
        "tokens_tree": packed.tree_tokens,
        "tokens_padded": sum(rows.token.size for rows in packed.micro_batches),
        "sharing_ratio": packed.flat_tokens / packed.tree_tokens if packed.tree_tokens else None,
    }


def _token_metrics(batch: Batch, stats: Sequence[TokenStats], has_reference: bool) -> Metrics:
    """Over the tokens that were scored. A figure over no tokens is None, never 0."""
    micro_batches = batch.packed.micro_batches
    real = [np.asarray(rows.targets.weight) > 0 for rows in micro_batches]

    def gather(columns: Sequence[jax.Array | np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(column[mask] for column, mask in zip(columns, real, strict=True))])

    def mean(values: np.ndarray) -> float | None:
        return float(values.mean()) if len(values) else None

    gap = np.abs(gather([s.logprob for s in stats]) - gather([r.targets.rollout_logprob for r in micro_batches]))
    if not len(batch.advantages):  # There was no sampler to disagree with.
        gap = gap[:0]
    return {
        "loss": float(gather([s.loss for s in stats]).sum()),
        "entropy": mean(gather([s.entropy for s in stats])),
        "kl": mean(gather([s.kl for s in stats])) if has_reference else None,
        "clip_fraction": mean(gather([s.clipped for s in stats])),
        "cap_fraction": mean(gather([s.capped for s in stats])),
        "logprob_gap_mean": mean(gap),
        "logprob_gap_p99": float(np.quantile(gap, 0.99)) if len(gap) else None,
        "logprob_gap_max": float(gap.max()) if len(gap) else None,
        "logprob_gap_tokens": len(gap),
    }
