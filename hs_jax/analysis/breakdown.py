"""What a mean reward hides: the grader's named scores, and the reward of each task set."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from hs_jax.core.trajectory.episode import Episode

MOST_SHOWN = 12  # Of the sub-scores, in a table or as curves. ClawGym's checkers give thousands of names.


class SubScores(NamedTuple):
    means: Mapping[str, float]
    episodes: Mapping[str, int]  # How many have each.

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "SubScores":
        counts = Counter(name for episode in episodes if episode.grade for name in episode.grade.scores)
        return cls(mean_scores(episodes), dict(sorted(counts.items())))


def commonest(counts: Iterable[Mapping[str, int]]) -> tuple[list[str], int]:
    """The names to show, and the number of those that are left out."""
    total = Counter[str]()
    for own in counts:
        total.update(own)
    names = sorted(total, key=lambda name: (-total[name], name))
    return names[:MOST_SHOWN], len(names[MOST_SHOWN:])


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
