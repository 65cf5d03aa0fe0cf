"""Which episodes to list."""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from hs_jax.analysis.breakdown import task_set_of
from hs_jax.analysis.statistics import ROUNDING
from hs_jax.core.errors import UserError, did_you_mean
from hs_jax.core.settings import split_list
from hs_jax.core.trajectory.episode import UNSCORED, Episode, Status


class Range(NamedTuple):
    low: float
    high: float

    @classmethod
    def parse(cls, flag: str, text: str) -> "Range":
        """Both ends belong to it."""
        low, dots, high = text.partition("..")
        try:
            found = cls(float(low or "-inf"), float(high or "inf")) if dots else cls(float(text), float(text))
        except ValueError:
            found = None
        if not (found and found.low <= found.high):
            raise UserError(f"{flag}={text}: write a number or a range, such as 1, 2..5, 2.. or ..5.")
        return found

    def holds(self, value: float | None) -> bool:
        return value is not None and self.low - ROUNDING <= value <= self.high + ROUNDING


@dataclass(frozen=True)
class Filters:
    steps: Range | None = None
    last_step: bool = False
    tasks: tuple[str, ...] = ()
    harnesses: tuple[str, ...] = ()
    statuses: frozenset[str] = frozenset()
    rewards: Range | None = None

    @classmethod
    def parse(cls, step: str, task: str, harness: str, status: str, reward: str) -> "Filters":
        """An empty one lets everything through."""
        known = {"unscored": UNSCORED} | {one.value: frozenset([one]) for one in Status}
        for name in split_list(status):
            if name not in known:
                raise UserError(
                    f"--status={name} is unknown.{did_you_mean(name, known)} Choose from {', '.join(known)}."
                )
        return cls(
            Range.parse("--step", step) if step not in ("", "last") else None,
            step == "last",
            tuple(split_list(task)),
            tuple(split_list(harness)),
            frozenset(one for name in split_list(status) for one in known[name]),
            Range.parse("--reward", reward) if reward else None,
        )

    def steps_among(self, steps: list[int]) -> list[int]:
        return steps[-1:] if self.last_step else list(filter((self.steps or Range(0, math.inf)).holds, steps))

    def keep(self, episode: Episode) -> bool:
        """A task goes by its key, by its task set, or by its id within that."""
        task = episode.task
        return (
            (not self.steps or self.steps.holds(episode.step))
            and _matches(self.tasks, task, task_set_of(task), task.partition("/")[2])
            and _matches(self.harnesses, episode.harness)
            and (not self.statuses or episode.status in self.statuses)
            and (not self.rewards or self.rewards.holds(episode.reward))
        )


def _matches(patterns: tuple[str, ...], *names: str) -> bool:
    return not patterns or any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns for name in names)
