"""A time limit for graders that are the user's own Python."""

import asyncio
import dataclasses
from collections.abc import Sequence

from hs_jax.acting.tasks.checker import CheckerGrader
from hs_jax.core.protocols import Sandbox, Task
from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.messages import Message


def with_grader_time_limit(task: Task, seconds: float) -> Task:
    """A checker has its own, and keeps its output when that is passed."""
    grader = task.grader

    async def limited(task: Task, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
        try:
            async with asyncio.timeout(seconds) as timeout:
                return await grader(task, sandbox, transcript)
        except TimeoutError:
            if not timeout.expired():
                raise
        return Grade(0.0, output=f"The grader was stopped after tasks.grader_seconds={seconds:g}.", crashed=True)

    limited.__name__ = getattr(grader, "__name__", type(grader).__name__)  # A contract names the grader.
    return task if isinstance(grader, CheckerGrader) else dataclasses.replace(task, grader=limited)
