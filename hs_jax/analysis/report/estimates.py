"""Means and paired differences with their intervals. Tasks are the unit, and NaN marks a cell without a score."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from hs_jax.analysis.statistics import RESAMPLES, Cells, harness_means, interval, mean_of_known

MIN_TASKS = 8  # With fewer, resampling them says too little to give an interval.
ROUNDING = 1e-9
_MOST_DRAWS = 10_000_000


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None
    tasks: int

    @property
    def value_and_bounds(self) -> list[float]:
        return [x for x in (self.value, self.low, self.high) if x is not None]

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.low is not None and self.high is not None and (self.low > ROUNDING or self.high < -ROUNDING)


def mean_score(cells: Cells) -> Estimate | None:
    """Over tasks for each harness, then over harnesses, as in `summary.json`."""
    cells = cells[~np.isnan(cells).all(axis=1)]
    if not len(cells):
        return None
    means = mean_of_known(harness_means(cells, _draws(len(cells))), axis=1)
    low, high = (len(cells) >= MIN_TASKS and interval(means[1:])) or (None, None)
    return Estimate(float(means[0]), low, high, len(cells))


def joint_means(differences: Float[np.ndarray, "tasks terms"]) -> list[Estimate | None]:
    """With intervals that hold together. One at a time, nine gaps of pure chance would flag one in every fourth run."""
    means, tasks = mean_of_known(differences, axis=0), np.sum(~np.isnan(differences), axis=0)
    margins, sure = np.full(len(means), np.nan), tasks >= MIN_TASKS
    if sure.any():
        margins[sure] = joint_margins(np.nan_to_num(differences - means)[:, sure] / tasks[sure])
    return list(map(around, means.tolist(), margins.tolist(), tasks.tolist()))


def around(value: float, margin: float, tasks: int) -> Estimate | None:
    """NaN stands for no margin."""
    low, high = (None, None) if np.isnan(margin) else (value - margin, value + margin)
    return Estimate(value, low, high, tasks) if tasks else None


def joint_margins(influence: Float[np.ndarray, "tasks terms"]) -> Float[np.ndarray, "terms"]:
    """Half-widths that hold together at 95%, from each task's share of each term's error.

    A wild bootstrap (Cameron, Gelbach and Miller, 2008) flips the sign of each task's shares, and the largest |t| over
    the terms gives the critical value.
    """
    tasks = len(influence)
    squares = np.sum(influence**2, axis=0)
    noisy = squares > ROUNDING**2  # A term on which all tasks agree exactly has no t.
    shifts = np.random.default_rng(0).choice([-1.0, 1.0], (_resamples_for(tasks), tasks)) @ influence[:, noisy]
    t = np.abs(shifts) / np.sqrt(np.maximum(squares[noisy] - shifts**2 / tasks, ROUNDING * squares[noisy]))
    # The usual factor tasks / (tasks - 1) would stand in both t and the standard error, and cancel.
    return np.quantile(t.max(axis=1, initial=0), 0.95) * np.sqrt(squares) * noisy


def distance_sum(scores: Sequence[float]) -> tuple[float, int]:
    """The sum of |a - b| over all pairs of scores, and the number of pairs."""
    count = len(scores)
    return sum((2 * rank - count + 1) * score for rank, score in enumerate(sorted(scores))), count * (count - 1) // 2


def _resamples_for(tasks: int) -> int:
    """Fewer for very many tasks, to bound the memory."""
    return min(RESAMPLES, max(200, _MOST_DRAWS // tasks))


@functools.lru_cache(maxsize=2)
def _draws(tasks: int) -> Float[np.ndarray, "1+resamples tasks"]:
    """How often each task is drawn. The first row is the sample itself."""
    draws = np.random.default_rng(0).multinomial(tasks, np.full(tasks, 1 / tasks), _resamples_for(tasks))
    return np.vstack([np.ones(tasks), draws])
