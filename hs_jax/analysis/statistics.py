"""Statistics over a grid of scores, in which NaN marks an episode that has none."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

Grid = Float[np.ndarray, "tasks harnesses runs"]
Cells = Float[np.ndarray, "tasks harnesses"]

RESAMPLES = 2000


def mean_of_known(values: np.ndarray, axis: int) -> np.ndarray:
    """NaN where nothing is known."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.sum(~np.isnan(values), axis)


def pass_rates(grid: Grid, k: int, pass_score: float) -> tuple[Cells, Cells]:
    """Unbiased estimates that any of k runs passes (pass@k), and that all k do (Pass^k).

    With c passes in n runs: 1 - C(n - c, k) / C(n, k) (Chen et al., arXiv 2107.03374), and C(c, k) / C(n, k)
    (Yao et al., arXiv 2406.12045). Both are NaN for a cell with fewer than k scored runs.
    """
    runs, passes = np.sum(~np.isnan(grid), axis=-1), np.sum(grid >= pass_score - 1e-9, axis=-1)
    choose = np.array([math.comb(n, k) for n in range(grid.shape[-1] + 1)], float)
    with np.errstate(invalid="ignore"):
        return 1 - choose[runs - passes] / choose[runs], choose[passes] / choose[runs]


def resample_tasks(tasks: int) -> Int[np.ndarray, "resamples tasks"]:
    """How often each task is drawn. Tasks are the unit, since the episodes of one task are not independent."""
    return np.random.default_rng(0).multinomial(tasks, np.full(tasks, 1 / tasks), RESAMPLES)


def harness_means(
    cells: Cells, draws: Int[np.ndarray, "*resamples tasks"]
) -> Float[np.ndarray, "*resamples harnesses"]:
    with np.errstate(invalid="ignore"):
        return (draws @ np.nan_to_num(cells)) / (draws @ (~np.isnan(cells)).astype(float))


def interval(resampled: Sequence[float] | np.ndarray) -> tuple[float, float] | None:
    """The 95% percentile interval."""
    known = np.asarray(resampled)[~np.isnan(resampled)]
    return (float(np.quantile(known, 0.025)), float(np.quantile(known, 0.975))) if len(known) else None
