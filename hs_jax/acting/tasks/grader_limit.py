"""A time limit for graders that are the user's own Python."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

from hs_jax.acting.plain.calling import Function
from hs_jax.acting.plain.rewards import PlainReward, is_plain
from hs_jax.acting.sandbox.stopwatch import Stopwatch
from hs_jax.acting.tasks.checker import CheckerGrader
from hs_jax.core.errors import UserError
from hs_jax.core.protocols import Grader, Sandbox, Task
from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.messages import Message

_BY_NAME = (
    "It was called as an async Grader, with the task, the sandbox and the transcript. A plain reward names its "
    "parameters after the columns and calls the reply `completion`. Its decorators need functools.wraps."
)


@dataclasses.dataclass(frozen=True)
class TimedGrader:
    own: Grader
    seconds: float

    async def __call__(self, task: Task, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
        try:
            async with Stopwatch(self.seconds).running() as timeout:
                grade: Any = self.own(task, sandbox, transcript)
                grade = await grade if (is_async := inspect.isawaitable(grade)) else grade
                if is_async and hasattr(grade, "reward"):
                    return grade
                raise UserError(f"A grader must return hs_jax.Grade(reward), and returned {grade!r:.100}. {_BY_NAME}")
        except TimeoutError:
            if not timeout.expired():
                raise
        return Grade(0.0, output=f"The grader was stopped after tasks.grader_seconds={self.seconds:g}.", crashed=True)


def with_grader_time_limit(task: Task, seconds: float) -> Task:
    """A checker has its own, and keeps its output when that is passed."""
    if isinstance(task.grader, CheckerGrader):
        return task
    grader = PlainReward(task.grader) if is_plain(task.grader, task.metadata) else task.grader
    return dataclasses.replace(task, grader=TimedGrader(grader, seconds))


def plain_reward(task: Task) -> Function | None:
    """The function that grades the task, if that takes its arguments by name."""
    own = task.grader.own if isinstance(task.grader, TimedGrader) else None
    return own.function if isinstance(own, PlainReward) else None
