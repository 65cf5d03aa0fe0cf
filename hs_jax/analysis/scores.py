"""An evaluation's results as a grid of tasks x harnesses. Every figure on a model starts here."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

import numpy as np

from hs_jax.analysis.statistics import Cells
from hs_jax.core.trajectory.episode import is_score
from hs_jax.workdir.layout import Result


class Scores:
    def __init__(self, results: Iterable[Result], tasks: Iterable[str] = (), harnesses: Iterable[str] = ()) -> None:
        """`tasks` and `harnesses` give the order, on which a bootstrap's draws depend. Only those with a score stay."""
        self.results = list(results)
        self.failures = Counter(result.status for result in self.results if result.reward is None)
        self.scored = len(self.results) - self.failures.total()
        self.rewards: dict[tuple[str, str], list[float]] = defaultdict(list)
        for result in self.results:
            if result.reward is not None:  # The first release stored rewards that no mean survives. Today they are 0.
                self.rewards[result.task, result.harness].append(result.reward if is_score(result.reward) else 0.0)
        self.tasks = _in_order({task for task, _ in self.rewards}, tasks)
        self.harnesses = _in_order({harness for _, harness in self.rewards}, harnesses)
        self.cells = self.cells_of(self.tasks, self.harnesses)

    def cells_of(
        self, tasks: Sequence[str], harnesses: Sequence[str], measure: Callable[[list[float]], float] = fmean
    ) -> Cells:
        """`measure` makes one number of the runs of a task under a harness."""
        runs = (self.rewards.get((task, name)) for task in tasks for name in harnesses)
        return np.array([measure(rewards) if rewards else np.nan for rewards in runs]).reshape(
            len(tasks), len(harnesses)
        )

    def less(self, reference: "Scores") -> Cells:
        """Paired by task and harness."""
        return self.cells - reference.cells_of(self.tasks, self.harnesses)


def _in_order(names: set[str], order: Iterable[str]) -> list[str]:
    return [name for name in dict.fromkeys([*order, *sorted(names)]) if name in names]
