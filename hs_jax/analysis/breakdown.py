"""What a mean reward hides: the grader's named scores, and the reward of each task set."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from hs_jax.core.trajectory.episode import Episode


def task_set_of(task: str) -> str:
    """A task is called `SUITE/ID`."""
    return task.partition("/")[0]


def mean_scores(episodes: Iterable[Episode]) -> dict[str, float]:
    """Each sub-score's mean, over the episodes that have it."""
    given = defaultdict(list)
    for episode in episodes:
        for name, score in episode.grade.scores.items() if episode.grade else ():
            given[name].append(score)
    return {name: fmean(given[name]) for name in sorted(given)}
