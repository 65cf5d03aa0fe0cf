"""Means and paired differences with their 95% intervals. NaN marks a cell without a score.

Tasks are the unit, since the episodes of one task are not independent.
"""

import functools
import math
from collections.abc import Sequence
from statistics import fmean, stdev, variance
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, UInt8
from scipy.special import stdtrit

Cells = Float[np.ndarray, "tasks harnesses"]

MIN_TASKS = 8  # With fewer, resampling them says too little to give an interval.
ROUNDING = 1e-9
_RESAMPLES, _MOST_DRAWS = 2000, 10_000_000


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


def as_json(estimate: Estimate | None) -> dict[str, Any]:
    """As `summary.json` and `study.json` hold it."""
    value, *bounds = estimate.value_and_bounds if estimate else [None]
    return {"value": value, "interval": bounds or None}


def mean_of_known(values: np.ndarray, axis: int) -> np.ndarray:
    """NaN where nothing is known."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.sum(~np.isnan(values), axis)


def mean_score(cells: Cells) -> Estimate | None:
    """Over tasks for each harness, then over harnesses, with a percentile bootstrap over the scored tasks."""
    cells = cells[~np.isnan(cells).all(axis=1)]
    if not (tasks := len(cells)):
        return None
    draws = _draws(tasks).astype(float)
    with np.errstate(invalid="ignore"):
        by_harness = (draws @ np.nan_to_num(cells)) / (draws @ (~np.isnan(cells)).astype(float))
    means = mean_of_known(by_harness, axis=1)
    low, high = np.quantile(means[1:], [0.025, 0.975]).tolist() if tasks >= MIN_TASKS else (None, None)
    return Estimate(float(means[0]), low, high, tasks)


def across_seeds(values: Sequence[float]) -> Estimate | None:
    """With Student's interval, which one seed does not have. Here seeds take the place of tasks."""
    if not (count := len(values)):
        return None
    margin = float(stdtrit(count - 1, 0.975)) * stdev(values) / math.sqrt(count) if count > 1 else math.nan
    return around(fmean(values), margin, count)


def margin_over_tasks(suites: Sequence[Sequence[float]]) -> float:
    """Student's, for the mean of the suites' means, with Welch's degrees of freedom. NaN for too few tasks."""
    if min(map(len, suites), default=0) < MIN_TASKS:
        return math.nan
    variances = [variance(tasks) / len(tasks) for tasks in suites]
    if (total := sum(variances)) < ROUNDING**2:
        return 0.0
    freedom = total**2 / sum(part**2 / (len(tasks) - 1) for part, tasks in zip(variances, suites, strict=True))
    return float(stdtrit(freedom, 0.975)) * math.sqrt(total) / len(suites)


def pass_rates(rewards: Sequence[float], k: int, pass_score: float) -> tuple[float, float]:
    """Unbiased estimates that any of k runs passes (pass@k), and that all k do (Pass^k).

    With c passes in n runs: 1 - C(n - c, k) / C(n, k) (Chen et al., arXiv 2107.03374), and C(c, k) / C(n, k)
    (Yao et al., arXiv 2406.12045). Both are NaN with fewer than k runs.
    """
    runs, passes = len(rewards), sum(reward >= pass_score - ROUNDING for reward in rewards)
    subsets = math.comb(runs, k) or math.nan
    return 1 - math.comb(runs - passes, k) / subsets, math.comb(passes, k) / subsets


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
    return min(_RESAMPLES, max(200, _MOST_DRAWS // tasks))


@functools.lru_cache(maxsize=64)  # Failed episodes leave each harness with another number of tasks.
def _draws(tasks: int) -> UInt8[np.ndarray, "1+resamples tasks"]:
    """How often each task is drawn. The first row is the sample itself."""
    draws = np.random.default_rng(0).multinomial(tasks, np.full(tasks, 1 / tasks), _resamples_for(tasks))
    return np.vstack([np.ones(tasks), draws]).astype(np.uint8)
