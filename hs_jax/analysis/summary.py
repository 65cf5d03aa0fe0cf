"""From results to figures. Every figure is a mean over tasks for each harness, then a mean over harnesses."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hs_jax.analysis.statistics import Cells, Grid, harness_means, interval, mean_of_known, pass_rates, resample_tasks
from hs_jax.workdir.results import Cell, Result

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Scores:
    tasks: Sequence[str]
    harnesses: Sequence[str]
    runs: int
    results: Mapping[Cell, Result]

    @property
    def cells(self) -> list[Cell]:
        """A whole run comes before the next, and rollouts that share a prompt's start stay close."""
        return [Cell(task, name, run) for run in range(self.runs) for task in self.tasks for name in self.harnesses]

    @property
    def grid(self) -> Grid:
        rewards = [self.results[cell].reward if cell in self.results else None for cell in self.cells]
        return np.array(rewards, float).reshape(self.runs, len(self.tasks), -1).transpose(1, 2, 0)


def summarise(scores: Scores, pass_score: float) -> dict[str, Any]:
    grid, draws = scores.grid, resample_tasks(len(scores.tasks))
    mean_score = _figures(mean_of_known(grid, axis=-1), draws)
    rates = {str(k): [_figures(r, draws) for r in pass_rates(grid, k, pass_score)] for k in range(1, scores.runs + 1)}
    results = [scores.results[cell] for cell in scores.cells if cell in scores.results]

    def column(index: int, results: Sequence[Result]) -> dict[str, Any]:
        return {
            "pass_at_1": mean_score[index],
            "pass_at_k": {k: any_passes[index] for k, (any_passes, _) in rates.items()},
            "pass_hat_k": {k: all_pass[index] for k, (_, all_pass) in rates.items()},
            "episodes": len(results),
            "statuses": dict(sorted(Counter(r.status for r in results if r.reward is not None).items())),
            "failures": dict(sorted(Counter(r.status for r in results if r.reward is None).items())),
        }

    harnesses = {name: column(i, [r for r in results if r.harness == name]) for i, name in enumerate(scores.harnesses)}
    known = [name for name, figures in harnesses.items() if figures["pass_at_1"]["value"] is not None]
    return {
        "format_version": FORMAT_VERSION,
        "tasks": len(scores.tasks),
        "runs": scores.runs,
        "pass_score": pass_score,
        **column(-1, results),
        "worst_harness": min(known, key=lambda name: harnesses[name]["pass_at_1"]["value"], default=None),
        "harnesses": harnesses,
    }


def change_between(before: Scores, after: Scores) -> dict[str, Any]:
    """The change in Pass@1, paired by task and harness."""
    difference = mean_of_known(after.grid, axis=-1) - mean_of_known(before.grid, axis=-1)
    return _figures(difference, resample_tasks(len(difference)))[-1]


def _figures(cells: Cells, draws: np.ndarray) -> list[dict[str, Any]]:
    """A value with its interval for each harness, and last for all together."""
    by_harness = harness_means(cells, np.vstack([np.ones(len(cells)), draws]))
    columns = np.column_stack([by_harness, mean_of_known(by_harness, axis=1)]).T
    return [
        {
            "value": None if math.isnan(value) else float(value),
            "interval": interval(resampled) if len(cells) > 1 else None,
        }
        for value, *resampled in columns
    ]
