"""What the training loop consumes: a stream of finished batches. RL and SFT each supply one."""

import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from hs_jax.core.protocols import Assignment, Feedback
from hs_jax.core.trajectory.episode import Episode
from hs_jax.learning.update.batch import Batch


class Stopwatch:
    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self._mark = time.monotonic()

    def lap(self, phase: str) -> None:
        previous, self._mark = self._mark, time.monotonic()
        self.laps[phase] = self._mark - previous


@dataclass(frozen=True)
class StepData:
    step: int
    batches: Sequence[Batch]  # One for each minibatch.
    metrics: Mapping[str, Any]
    watch: Stopwatch
    assignments: tuple[Assignment, ...] = ()
    episodes: Sequence[Episode] = ()


class Stream(Protocol):
    state: Any  # JSON, which every checkpoint holds.

    def batches(self, first_step: int, last_step: int) -> Generator[StepData]:
        """Closing it abandons the work on later steps."""

    def observe(self, feedback: Feedback) -> Mapping[str, Any]:
        """Hears how a step went. Returns what to add to its metrics."""

    def warnings(self, data: StepData, rows: Sequence[Mapping[str, Any]]) -> list[str]:
        """For the user, from the metrics up to this step."""
