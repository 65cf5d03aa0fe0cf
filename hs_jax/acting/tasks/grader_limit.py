"""A time limit for graders that are the user's own Python."""

import asyncio
import dataclasses
from collections.abc import Sequence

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
                return await self.own(task, sandbox, transcript)
        except TimeoutError:
            if not timeout.expired():
                raise
        return Grade(0.0, output=f"The grader was stopped after tasks.grader_seconds={self.seconds:g}.", crashed=True)


def with_grader_time_limit(task: Task, seconds: float) -> Task:
    """A checker has its own, and keeps its output when that is passed."""
    if isinstance(task.grader, CheckerGrader):
        return task
    return dataclasses.replace(task, grader=TimedGrader(task.grader, seconds))
