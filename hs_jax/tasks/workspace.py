"""A task's life in a sandbox: its files go in, and when the agent is gone its grader does."""

import dataclasses
import math
from collections.abc import Sequence

from hs_jax.errors import SandboxError, ToolError
from hs_jax.protocols import LimitReachedError, Sandbox, Task
from hs_jax.sandbox.files import changes, put_files, snapshot
from hs_jax.trajectory.episode import Grade
from hs_jax.trajectory.messages import Message


async def prepare_workspace(task: Task, sandbox: Sandbox) -> dict[str, str]:
    """Copies the inputs in, and returns the snapshot that `grade_workspace` compares with."""
    try:
        await put_files(sandbox, task.files)
        return await snapshot(sandbox)
    except (ToolError, LimitReachedError) as error:
        raise SandboxError(f"The files of {task.id} could not be copied in: {error}") from error


async def grade_workspace(
    task: Task, sandbox: Sandbox, transcript: Sequence[Message], before: dict[str, str]
) -> tuple[Grade, dict[str, str]]:
    """The grade and the changed files. A workspace that breaks its checker scores 0."""
    changed: dict[str, str] = {}
    try:
        await sandbox.stop_processes()
        changed = changes(before, await snapshot(sandbox))
        grade = await task.grader(task, sandbox, transcript)
    except (LimitReachedError, ToolError) as error:
        return Grade(0.0, output=f"Grading stopped: {error}", crashed=True), changed
    if not math.isfinite(grade.reward):
        return dataclasses.replace(grade, reward=0.0, crashed=True), changed
    return dataclasses.replace(grade, reward=float(grade.reward)), changed
