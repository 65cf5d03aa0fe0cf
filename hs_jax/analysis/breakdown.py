"""What a mean reward hides: the grader's named scores, and the reward of each task set."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import NamedTuple

from hs_jax.core.trajectory.episode import Episode

MOST_SHOWN = 12  # Of the sub-scores, in a table or as curves. ClawGym's checkers give thousands of names.


class SubScores(NamedTuple):
    means: Mapping[str, float]
    episodes: Mapping[str, int]  # How many have each.

    @classmethod
    def of(cls, episodes: Iterable[Episode]) -> "SubScores":
        given = _by_name(episodes)
        return cls({name: fmean(own) for name, own in given.items()}, {name: len(own) for name, own in given.items()})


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
    return dict(SubScores.of(episodes).means)


def _by_name(episodes: Iterable[Episode]) -> dict[str, list[float]]:
    """A crashed grader gives 0 in what all others of its set score, or a model could seem right by breaking it."""
    given, usual, crashes = defaultdict(list), dict[str, set[str]](), Counter[str]()
    for episode in episodes:
        if grade := episode.grade:
            for name, score in grade.scores.items():
                given[name].append(score)
            task_set = task_set_of(episode.task)
            if grade.crashed and not grade.scores:
                crashes[task_set] += 1
            else:
                usual[task_set] = usual.get(task_set, set(grade.scores)).intersection(grade.scores)
    for task_set, count in crashes.items():
        for name in usual.get(task_set, ()):
            given[name] += [0.0] * count
    return dict(sorted(given.items()))
