"""Means and paired differences with their intervals. Tasks are the unit, and NaN marks a cell without a score."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from hs_jax.evaluation.statistics import RESAMPLES, Cells, harness_means, interval, mean_of_known

MIN_TASKS = 8  # With fewer, resampling them says too little to give an interval.
ROUNDING = 1e-9
_MOST_DRAWS = 10_000_000


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None
    tasks: int

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.low is not None and self.high is not None and (self.low > ROUNDING or self.high < -ROUNDING)


def resamples_for(tasks: int) -> int:
    """Fewer for very many tasks, to bound the memory."""
    return min(RESAMPLES, max(200, _MOST_DRAWS // tasks))


def mean_score(cells: Cells) -> Estimate | None:
    """Over tasks for each harness, then over harnesses, as in `summary.json`."""
    cells = cells[_scored(cells)]
    return _estimate(_resampled_means(cells), len(cells)) if len(cells) else None


def difference(cells: Cells, reference: Cells) -> Estimate | None:
    """Between two groups of harnesses, on the tasks that both have scores for."""
    both = _scored(cells) & _scored(reference)
    if not both.any():
        return None
    return _estimate(_resampled_means(cells[both]) - _resampled_means(reference[both]), int(both.sum()))


def distance_sum(scores: Sequence[float]) -> tuple[float, int]:
    """The sum of |a - b| over all pairs of scores, and the number of pairs."""
    count = len(scores)
    return sum((2 * rank - count + 1) * score for rank, score in enumerate(sorted(scores))), count * (count - 1) // 2


def _scored(cells: Cells) -> np.ndarray:
    return ~np.isnan(cells).all(axis=1)


def _resampled_means(cells: Cells) -> Float[np.ndarray, "1+resamples"]:
    return mean_of_known(harness_means(cells, _draws(len(cells))), axis=1)


@functools.lru_cache(maxsize=2)
def _draws(tasks: int) -> Float[np.ndarray, "1+resamples tasks"]:
    """How often each task is drawn. The first row is the sample itself."""
    draws = np.random.default_rng(0).multinomial(tasks, np.full(tasks, 1 / tasks), resamples_for(tasks))
    return np.vstack([np.ones(tasks), draws])


def _estimate(means: np.ndarray, tasks: int) -> Estimate:
    low, high = (tasks >= MIN_TASKS and interval(means[1:])) or (None, None)
    return Estimate(float(means[0]), low, high, tasks)
