"""A task's life in a sandbox: its files go in, and when the agent is gone its grader does."""

import contextlib
from collections.abc import Sequence
from typing import Any

from hs_jax.acting.sandbox.files import changes, make_readable, put_files, snapshot
from hs_jax.acting.tasks.harbor.trial import trial_of
from hs_jax.acting.tasks.scores import SCORE_RULE
from hs_jax.core.errors import SandboxError, ToolError
from hs_jax.core.protocols import LimitReachedError, Sandbox, Task
from hs_jax.core.trajectory.episode import Grade, is_score
from hs_jax.core.trajectory.messages import Message


async def prepare_workspace(task: Task, sandbox: Sandbox) -> dict[str, str]:
    """Copies the inputs in, and returns the snapshot that `grade_workspace` compares with."""
    if not task.workspace:
        return {}
    try:
        await (trial.begin(sandbox) if (trial := trial_of(task)) else put_files(sandbox, task.files))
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
        if task.workspace:
            if not trial_of(task):  # There root can read all, and modes and links may be what is tested.
                await make_readable(sandbox)
            changed = changes(before, await snapshot(sandbox))
        grade = await task.grader(task, sandbox, transcript)
    except (LimitReachedError, ToolError) as error:
        return Grade(0.0, output=f"Grading stopped: {error}", crashed=True), changed
    return _storable(grade), changed


def _storable(grade: Grade) -> Grade:
    """A user's grader may give NumPy's numbers, bytes or None, which could not be stored or not be read again."""
    given = {str(name): score for name, score in (grade.scores or {}).items() if score is not None}
    scores = {name: number for name, score in given.items() if (number := _as_score(score)) is not None}
    output = grade.output.decode(errors="replace") if isinstance(grade.output, bytes) else str(grade.output)
    output += "".join(f"\nThe score {name} is left out. {SCORE_RULE}" for name in given if name not in scores)
    if (reward := _as_score(grade.reward)) is None:
        output += f"\nThe reward is {grade.reward!r:.100}. {SCORE_RULE}"
    return Grade(reward or 0.0, scores, output, bool(grade.crashed) or reward is None, str(grade.formula))


def _as_score(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return float(value) if is_score(float(value)) else None
    return None
