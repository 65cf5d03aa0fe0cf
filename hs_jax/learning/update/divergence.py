"""Tells a model that training has ruined from one that it has merely changed.

Weights are checked after every step. Finite ones can be ruinous too, so before a checkpoint the models must also make
sense of rows that they were trained on.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hs_jax.learning.model.decoder import Decoder
from hs_jax.learning.model.weights import LORA_A, LORA_B
from hs_jax.learning.update.batch import Batch
from hs_jax.learning.update.measures import Witness
from hs_jax.learning.update.programs import Update
from hs_jax.learning.update.rows import Rows
from hs_jax.learning.update.state import TrainState, zeros_like
from hs_jax.learning.update.step import score

_LARGEST_WEIGHT = 1e5  # More than float16 holds.
_RUINOUS_RATIO = 1e3  # Of a value to the largest return, and of an adapter to its weight.


def fault_in_weights(decoder: Decoder) -> str:
    """Empty if there is none, as with all the faults here."""
    name = _first_beyond(decoder.named_weights(), _LARGEST_WEIGHT)
    return name and f"the weight {name} is not finite, or is above {_LARGEST_WEIGHT:g}"


def fault_in_state(state: TrainState) -> str:
    if name := _first_beyond(state.adam.mu, math.inf) or _first_beyond(state.adam.nu, math.inf):
        return f"the optimiser's state for {name} is not finite"
    return fault_in_weights(state.params) or _fault_in_adapters(state.params)


class PolicyWatch:
    """Keeps the last micro-batch that the policy made good sense of, or else the best. So a slow ruin shows too."""

    def __init__(self, update: Update, valid_ids: int, temperature: float) -> None:
        self._update, self._guess, self._sharpening = update, math.log(valid_ids), 1 / min(temperature, 1)
        self._witness: Witness | None = None

    def see(self, witness: Witness | None) -> None:
        bar = max(self._guess / 2, self._witness.losses.mean()) if self._witness else math.inf
        if witness and witness.losses.mean() <= bar and not self._fault_in(witness):
            self._witness = witness

    def fault(self, params: Decoder) -> str:
        """Through `accumulate`, since that is compiled for these rows and `score` may not be."""
        if self._witness is None:
            return ""
        update, rows = self._update, self._witness.rows
        _, stats = update.accumulate(zeros_like(params.trained_weights()), params, update.place(rows), np.float32(1))
        return self._fault_in(Witness(rows, jax.device_get(stats.logprob)))

    def _fault_in(self, seen: Witness) -> str:
        before, now = (self._witness or seen).losses, seen.losses
        # Ruin is a loss near that of a blind guess or above it, and far above what the same tokens cost before.
        if not now.mean() < max(0.9 * self._guess, before.mean() + self._guess / 2) * self._sharpening:
            return f"its loss on tokens that it was trained on went from {before.mean():.3g} to {now.mean():.3g}"
        was_blind, is_blind = (np.allclose(losses, self._guess, rtol=1e-6) for losses in (before, now))
        # A norm whose sum overflows gives zeros.
        return "its activations overflow, so that all tokens are equally likely" if is_blind and not was_blind else ""


class CriticWatch:
    def __init__(self, update: Update) -> None:
        self._update, self._largest_return = update, 1.0
        self._rows: Rows | None = None

    def see(self, batches: Sequence[Batch]) -> None:
        for rows in (rows for batch in batches for rows in batch.packed.micro_batches):
            self._rows = rows
            self._largest_return = max(self._largest_return, float(np.abs(rows.targets.value_target).max()))

    def fault(self, params: Decoder) -> str:
        if self._rows is None:
            return ""
        largest = np.abs(score(self._update, params, self._rows)[self._rows.targets.weight > 0]).max(initial=0)
        return "" if largest < _RUINOUS_RATIO * self._largest_return else f"it predicts a return of {largest:.3g}"


def _fault_in_adapters(decoder: Decoder) -> str:
    """The loss may not show it, since the frozen norm and head keep the logits small."""
    if not (adapters := decoder.architecture.adapters):
        return ""
    weights = decoder.named_weights()
    for name in (name for name in weights if name + LORA_A in weights):
        size = float(_relative_size(weights[name], weights[name + LORA_A], weights[name + LORA_B]))
        if (ratio := size * adapters.alpha / adapters.rank) > _RUINOUS_RATIO:
            return f"the adapter of {name} is {ratio:.3g} times as large as that weight"
    return ""


@jax.jit
def _relative_size(
    weight: Float[Array, "*stack out in"], a: Float[Array, "*stack rank in"], b: Float[Array, "*stack out rank"]
) -> Float[Array, ""]:
    """|BA| / |W|, without forming BA."""
    return jnp.sqrt(jnp.sum((b.mT @ b) * (a @ a.mT)) / jnp.sum(jnp.square(weight.astype(jnp.float32))))


def _first_beyond(arrays: Mapping[str, Any], limit: float) -> str:
    """One at a time, since offloaded ones may not fit on the devices together."""
    on_device = ((name, jax.device_put(x, x.sharding.with_memory_kind("device"))) for name, x in arrays.items())
    return next((name for name, x in on_device if not _is_within(x, limit)), "")


@jax.jit
def _is_within(x: Float[Array, "..."], limit: float) -> Bool[Array, ""]:
    return jnp.all(jnp.abs(x) < limit)
