"""What a step's updates measured. A figure over no tokens is None, never 0."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from hs_jax.learning.update.batch import Batch
from hs_jax.learning.update.programs import StepStats
from hs_jax.learning.update.rows import Rows

Metrics = dict[str, Any]
SKETCH, WITNESS = "gradient_sketch", "witness"  # No numbers: for the scheduler and the learner, not for the log.
FARTHEST = "farthest_logprob"  # Nor is this. It is what the sampler gave the token with the largest gap.


class Witness(NamedTuple):
    """A micro-batch, and the log-probabilities that some weights gave it."""

    rows: Rows
    logprob: Float[np.ndarray, "rows targets"]

    @property
    def losses(self) -> Float[np.ndarray, "real"]:
        return -_real([self.rows], [self.logprob])


class Trained(NamedTuple):
    """One optimiser update."""

    batch: Batch
    token_stats: list[Any]  # Of each micro-batch.
    stats: StepStats


def policy_metrics(updates: Sequence[Trained], per_epoch: int) -> Metrics:
    rows, stats = _micro_batches(updates)
    # SFT has no sampler to disagree with.
    sampled, first_stats = _micro_batches([update for update in updates[:per_epoch] if len(update.batch.advantages)])
    before = [s.logprob if r.old_logprob is None else r.old_logprob for r, s in zip(sampled, first_stats, strict=True)]
    has_reference = any(r.reference_logprob is not None for r in rows)
    sketches = [update.stats.sketch for update in updates if update.stats.applied and update.stats.sketch.size]
    return {
        **_optimiser_metrics(updates),
        **({SKETCH: np.mean(sketches, axis=0)} if sketches else {}),
        **({WITNESS: Witness(rows[0], stats[0].logprob)} if rows and rows[0].targets.weight.any() else {}),
        "entropy": _mean(_real(rows, [s.entropy for s in stats])),
        "kl": _mean(_real(rows, [s.kl for s in stats])) if has_reference else None,
        "clip_fraction": _mean(_real(rows, [s.clipped for s in stats])),
        "cap_fraction": _mean(_real(rows, [s.capped for s in stats])),
        **gap_metrics(sampled, before),
        **route_metrics(_micro_batches(updates[:1])[1]),  # Later updates have other routers than the step began with.
    }


def critic_metrics(updates: Sequence[Trained]) -> Metrics:
    """The explained variance is that of the values before the step."""
    rows, stats = _micro_batches(updates)
    values, targets = (_real(rows, [getattr(r.targets, name) for r in rows]) for name in ("old_value", "value_target"))
    varies = len(targets) and np.ptp(targets) > 1e-5  # Less is the rounding of advantage + value.
    return {
        **{f"critic_{name}": value for name, value in _optimiser_metrics(updates).items()},
        "value_mean": _mean(values),
        "value_clip_fraction": _mean(_real(rows, [s.clipped for s in stats])),
        "explained_variance": float(1 - np.var(targets - values) / np.var(targets)) if varies else None,
    }


def gap_metrics(rows: Sequence[Rows], logprobs: Sequence[Any]) -> Metrics:
    sampled = _real(rows, [r.targets.rollout_logprob for r in rows])
    gap = np.abs(_real(rows, logprobs) - sampled)
    return {
        "logprob_gap_mean": _mean(gap),
        "logprob_gap_p99": float(np.quantile(gap, 0.99)) if len(gap) else None,
        "logprob_gap_max": float(gap.max()) if len(gap) else None,
        "logprob_gap_tokens": len(gap),
        FARTHEST: float(sampled[gap.argmax()]) if len(gap) else None,
    }


def route_metrics(stats: Sequence[Any]) -> Metrics:
    """Nothing, unless routes are replayed."""
    if not (counts := [part.rerouted for part in stats if part.rerouted is not None]):
        return {}
    differing, recorded = np.sum(counts, axis=0)
    return {"route_mismatch": float(differing / recorded) if recorded else None}


def packing_metrics(batches: Sequence[Batch]) -> Metrics:
    flat, tree = sum(b.packed.flat_tokens for b in batches), sum(b.packed.tree_tokens for b in batches)
    return {
        "tokens_trained": sum(batch.tokens for batch in batches),
        "tokens_flat": flat,
        "tokens_tree": tree,
        "tokens_padded": sum(rows.token.size for batch in batches for rows in batch.packed.micro_batches),
        "sharing_ratio": flat / tree if tree else None,
    }


def _optimiser_metrics(updates: Sequence[Trained]) -> Metrics:
    return {
        "loss": _mean([sum(s.loss.sum(dtype=np.float64) for s in update.token_stats) for update in updates]),
        "gradient_norm": _mean([update.stats.gradient_norm for update in updates]),
        "learning_rate": _mean([update.stats.learning_rate for update in updates]),
        "update_skipped": not all(update.stats.applied for update in updates),
    }


def _micro_batches(updates: Sequence[Trained]) -> tuple[list[Rows], list[Any]]:
    rows = [rows for update in updates for rows in update.batch.packed.micro_batches]
    return rows, [stats for update in updates for stats in update.token_stats]


def _real(rows: Sequence[Rows], columns: Sequence[Any]) -> np.ndarray:
    """The columns joined, without their padding."""
    return np.concatenate([np.zeros(0), *(c[r.targets.weight > 0] for r, c in zip(rows, columns, strict=True))])


def _mean(values: Sequence[Any] | np.ndarray) -> float | None:
    return float(np.mean(values)) if len(values) else None
