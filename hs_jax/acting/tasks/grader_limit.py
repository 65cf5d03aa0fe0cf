"""A time limit for graders that are the user's own Python."""

import asyncio
import dataclasses
import inspect
from collections.abc import Sequence

from hs_jax.acting.plain.calling import Function
from hs_jax.acting.plain.rewards import PlainReward, as_grade, is_plain
from hs_jax.acting.tasks.checker import CheckerGrader
from hs_jax.core.protocols import Grader, Sandbox, Task
from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.messages import Message


@dataclasses.dataclass(frozen=True)
class TimedGrader:
    own: Grader
    seconds: float

    async def __call__(self, task: Task, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
        try:
            async with asyncio.timeout(self.seconds) as timeout:
                grade = self.own(task, sandbox, transcript)
                return as_grade(await grade if inspect.isawaitable(grade) else grade)
        except TimeoutError:
            if not timeout.expired():
                raise
        return Grade(0.0, output=f"The grader was stopped after tasks.grader_seconds={self.seconds:g}.", crashed=True)


def with_grader_time_limit(task: Task, seconds: float) -> Task:
    """A checker has its own, and keeps its output when that is passed."""
    if isinstance(task.grader, CheckerGrader):
        return task
    grader = PlainReward(task.grader) if is_plain(task.grader) else task.grader
    return dataclasses.replace(task, grader=TimedGrader(grader, seconds))


def plain_reward(task: Task) -> Function | None:
    """The function that grades the task, if that takes its arguments by name."""
    own = task.grader.own if isinstance(task.grader, TimedGrader) else None
    return own.function if isinstance(own, PlainReward) else None
