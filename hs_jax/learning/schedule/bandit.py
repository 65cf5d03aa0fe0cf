"""HarnessBandit (Wei et al., arXiv 2609.13739): one harness a step, favouring those that teach and that transfer."""

import base64
from collections.abc import Iterable, Sequence
from random import Random
from statistics import fmean
from typing import Any, TypedDict

import grain
import numpy as np
from jaxtyping import Float

from hs_jax.core.protocols import Assignment, Feedback
from hs_jax.core.seeds import derive_seed
from hs_jax.core.settings import BanditSettings

NEUTRAL = 0.5  # The utility of a signal that says nothing, and so an arm's value before its first step.
_FLAT = 1e-9

Sketch = Float[np.ndarray, "size"]


class State(TypedDict):
    values: dict[str, float]
    visits: dict[str, int]
    sketches: dict[str, str]  # Each visited arm's moving average, as float32 in base64.
    learnability: list[float | None]  # Of the last steps, whichever their arms.
    transferability: list[float | None]


def arm_probabilities(
    values: Float[np.ndarray, "arms"],
    visits: Float[np.ndarray, "arms"],
    exploration: float,
    temperature: float,
    floor: float,
) -> Float[np.ndarray, "arms"]:
    """p = (1 - floor) softmax((Q + c / sqrt(visits + 1)) / temperature) + floor / arms."""
    scores = values + exploration / np.sqrt(visits + 1)
    weights = np.exp((scores - scores.max()) / temperature)
    return (1 - floor) * weights / weights.sum() + floor / len(values)


def transferability(sketch: Sketch, others: Iterable[Sketch]) -> float | None:
    """The mean cosine to the other arms' sketches, or None while there is none. A zero gradient transfers 0."""
    cosines = [float(_unit(sketch) @ _unit(other)) for other in others if other.any()]
    return fmean(cosines) if cosines else None


def scaled_in_window(window: Sequence[float | None]) -> float:
    """The last signal, between the window's least (0) and greatest (1)."""
    known = [signal for signal in window if signal is not None]
    if window[-1] is None or max(known) - min(known) < _FLAT:
        return NEUTRAL
    return (known[-1] - min(known)) / (max(known) - min(known))


class HarnessBandit:
    def __init__(self, batches: grain.MapDataset, arms: Sequence[str], settings: BanditSettings, seed: int) -> None:
        self._batches, self._arms, self._settings, self._seed = batches, arms, settings, seed

    def initial_state(self) -> State:
        values, visits = dict.fromkeys(self._arms, NEUTRAL), dict.fromkeys(self._arms, 0)
        return State(values=values, visits=visits, sketches={}, learnability=[], transferability=[])

    def assign(self, step: int, state: State) -> list[Assignment]:
        if step <= self._settings.warmup_steps:
            arm = self._arms[(step - 1) % len(self._arms)]
        else:
            random = Random(derive_seed(self._seed, "arm", step))
            (arm,) = random.choices(self._arms, self._probabilities(step, state))
        return [Assignment(task, arm) for task in self._batches[step - 1]]

    def observe(self, state: State, feedback: Feedback) -> State:
        settings, arm, sketch = self._settings, feedback.assignments[0].harness, feedback.gradient_sketch
        sketches, transfers = dict(state["sketches"]), None
        if sketch is not None:
            # In the order of the arms, since a checkpoint need not keep that of the keys.
            others = (_decode(sketches[name]) for name in self._arms if name != arm and name in sketches)
            transfers = transferability(sketch, others)
            before = _decode(sketches[arm]) if arm in sketches else sketch
            sketches[arm] = _encode(before + settings.sketch_rate * (sketch - before))
        learning = [*state["learnability"], feedback.metrics["advantage_abs_mean"]][-settings.window :]
        transfer = [*state["transferability"], transfers][-settings.window :]
        weight, value = settings.transfer_weight, state["values"][arm]
        utility = (1 - weight) * scaled_in_window(learning) + weight * scaled_in_window(transfer)
        return State(
            values=state["values"] | {arm: value + settings.value_rate * (utility - value)},
            visits=state["visits"] | {arm: state["visits"][arm] + 1},
            sketches=sketches,
            learnability=learning,
            transferability=transfer,
        )

    def metrics(self, step: int, assigned_from: State, observed: State) -> dict[str, Any]:
        """With overlap, a step is assigned from an older state than the one before it."""
        return {
            "arm_probabilities": dict(zip(self._arms, self._probabilities(step, assigned_from), strict=True)),
            "arm_values": {arm: observed["values"][arm] for arm in self._arms},
            "learnability": observed["learnability"][-1],
            "transferability": observed["transferability"][-1],
        }

    def _probabilities(self, step: int, state: State) -> list[float]:
        """During the warm-up, each arm's share of a round."""
        settings = self._settings
        floor = settings.floor if step > settings.warmup_steps else 1.0
        values, visits = np.array([(state["values"][arm], state["visits"][arm]) for arm in self._arms]).T
        return arm_probabilities(values, visits, settings.exploration, settings.temperature, floor).tolist()


def _unit(sketch: Sketch) -> Sketch:
    wide = sketch.astype(np.float64)  # The squares of a small gradient would vanish in float32.
    return wide / (np.linalg.norm(wide) or 1)


def _encode(sketch: Sketch) -> str:
    return base64.b64encode(sketch.astype("<f4").tobytes()).decode()


def _decode(text: str) -> Sketch:
    return np.frombuffer(base64.b64decode(text), "<f4")
