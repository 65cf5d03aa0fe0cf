"""Checks tasks without a model: what doing nothing earns, and what the reference solution does."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from hs_jax.acting.browser.tools import visit_of, with_open_page
from hs_jax.acting.sandbox.factory import make_sandbox
from hs_jax.acting.sandbox.files import put_files
from hs_jax.acting.tasks.attempt import begin_attempt, preview_attempt
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.acting.tasks.harbor.trial import machine_of, trial_of
from hs_jax.acting.tasks.judge import judge_of
from hs_jax.acting.tasks.needs import skip_reason
from hs_jax.acting.tasks.workspace import grade_workspace, prepare_workspace
from hs_jax.core.errors import JudgeError, SandboxError, ToolError, UserError
from hs_jax.core.plugins import users_statement, users_traceback
from hs_jax.core.protocols import LimitReachedError, Sandbox, Task
from hs_jax.core.settings import Settings
from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.messages import Message

_SOLUTION = ".solution"
_FULL_MARKS = 1 - 1e-9


@dataclass(frozen=True)
class TaskCheck:
    suite: str
    id: str
    status: Literal[
        "ok",
        "skipped",
        "invalid",
        "sandbox_error",
        "judge_error",
        "grader_crashed",
        "solution_failed",
        "passes_untouched",
    ]
    reward: float | None = None  # Of the untouched workspace.
    solution_reward: float | None = None
    detail: str = ""


async def check_task(catalog: Catalog, key: str, settings: Settings) -> TaskCheck:
    suite, task_id = catalog.entries[key]
    try:
        task = preview_attempt(catalog, key, settings.tools).task
        if reason := await skip_reason(task.needs, settings):
            return TaskCheck(suite.name, task_id, "skipped", detail=reason)
        idle, _ = await _attempt(catalog, key, settings, solve=False)
        if idle.crashed:
            return TaskCheck(suite.name, task_id, "grader_crashed", idle.reward, detail=idle.output)
        if trial_of(task) and idle.reward >= _FULL_MARKS:  # Some of ClawGym's tasks are known to, and stay valid.
            return TaskCheck(suite.name, task_id, "passes_untouched", idle.reward, detail=idle.output)
        if not task.solution:
            return TaskCheck(suite.name, task_id, "ok", idle.reward, detail=idle.output if visit_of(task) else "")
        solved, log = await _attempt(catalog, key, settings, solve=True)
    except UserError as error:
        return TaskCheck(suite.name, task_id, "invalid", detail=str(error))
    except SandboxError as error:
        return TaskCheck(suite.name, task_id, "sandbox_error", detail=str(error))
    except JudgeError as error:
        return TaskCheck(suite.name, task_id, "judge_error", detail=str(error))
    except Exception as error:
        if not users_statement(error):
            raise
        return TaskCheck(suite.name, task_id, "grader_crashed", detail=users_traceback(error))
    if solved.crashed:
        return TaskCheck(suite.name, task_id, "grader_crashed", idle.reward, solved.reward, log + solved.output)
    if solved.reward < _FULL_MARKS:
        return TaskCheck(suite.name, task_id, "solution_failed", idle.reward, solved.reward, log + solved.output)
    return TaskCheck(suite.name, task_id, "ok", idle.reward, solved.reward)


async def _attempt(catalog: Catalog, key: str, settings: Settings, solve: bool) -> tuple[Grade, str]:
    async with Backstage(settings.sandbox, judge_of(settings.judge)) as backstage:
        task = (await begin_attempt(catalog, key, backstage, settings.tools, settings.seed)).task
        limits = catalog.sandbox_for(key, task, settings.sandbox)
        async with make_sandbox(limits, task.workspace, machine_of(task)) as sandbox:
            before, task = await prepare_workspace(task, sandbox), await with_open_page(task)
            log = (
                await _run_solution(task, sandbox, min(task.max_seconds, settings.rollout.max_seconds)) if solve else ""
            )
            if not solve and (trial := trial_of(task)):
                await trial.idle()
            transcript = [*task.history, Message("user", task.prompt), Message("assistant", "")]
            grade, _ = await grade_workspace(task, sandbox, transcript, before)
    return grade, log


async def _run_solution(task: Task, sandbox: Sandbox, seconds: float) -> str:
    files = [dataclasses.replace(file, path=f"{_SOLUTION}/{file.path}") for file in task.solution]
    # Moved out first, so that the checker sees only what the solution made.
    script = f"mv {_SOLUTION} /tmp/solution && bash /tmp/solution/solve.sh"
    try:
        if trial := trial_of(task):
            return await trial.solve(seconds)
        await put_files(sandbox, files)
        result = await sandbox.run(["sh", "-c", script], seconds=seconds)
    except (LimitReachedError, ToolError) as error:
        return f"The solution stopped: {error}\n"
    stopped = f"The solution was stopped after {seconds:g} seconds.\n" * result.timed_out
    return result.stderr.decode(errors="replace")[-2000:] + stopped
