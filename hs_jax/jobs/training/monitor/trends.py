"""Tells a change in a run's metrics from the noise of small batches."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

Row = Mapping[str, Any]
Rows = Sequence[Row]

# The least that a mean is trusted on. The episodes of a group are alike, so it is groups that count.
STRETCH_STEPS, STRETCH_GROUPS = 5, 40


class Change(NamedTuple):
    before: float
    after: float
    error: float  # The standard error of the difference.

    @property
    def rise(self) -> float:
        return self.after - self.before

    @property
    def surely_rose(self) -> bool:
        """The margin is wide, since the question is asked at every step of a long run."""
        return self.rise > 4 * self.error


def change(values: Sequence[float]) -> Change:
    """From the first third to the last. The noise is read off the jumps between steps, which a trend hardly widens."""
    third = max(1, len(values) // 3)
    variance = fmean([(second - first) ** 2 / 2 for first, second in itertools.pairwise(values)] or [math.inf])
    return Change(fmean(values[:third]), fmean(values[-third:]), math.sqrt(2 * variance / third))


def spans(rows: Rows) -> Iterator[Rows]:
    """The run, its last half, its last quarter and so on: a slow change shows in a long one, a late one in a short."""
    while len(rows) >= 3 * STRETCH_STEPS and total(rows, "groups") >= 3 * STRETCH_GROUPS:
        yield rows
        rows = rows[len(rows) // 2 :]


def stretch(rows: Iterable[Row], key: str) -> Rows:
    """The fewest of the first rows whose mean of `key` can be trusted. None at all while there are too few."""
    taken, groups = [], 0
    for row in (row for row in rows if row.get(key) is not None):
        taken.append(row)
        groups += row["groups"]
        if len(taken) >= STRETCH_STEPS and groups >= STRETCH_GROUPS:
            return taken
    return []


def column(rows: Rows, key: str) -> list[float]:
    """Without the steps that had nothing to measure, or that an earlier release wrote."""
    return [row[key] for row in rows if row.get(key) is not None]


def total(rows: Rows, key: str) -> float:
    return sum(column(rows, key))


def mean(rows: Rows, key: str) -> float:
    return fmean(column(rows, key) or [0])
