"""One rollout of a Harbor task: what happens in its sandbox before, between and after the agent's turns at it.

Tests are in the sandbox only while they run, and the rewards' folder is emptied just before.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hs_jax.acting.sandbox.machine import MachineSandbox
from hs_jax.acting.sandbox.spec import Machine
from hs_jax.acting.tasks.checker import MAX_STORED_CHARS
from hs_jax.acting.tasks.harbor.config import Healthcheck
from hs_jax.acting.tasks.harbor.rewards import grade_of, overall, parse_rewards, reaches
from hs_jax.core.errors import SandboxError, ToolError
from hs_jax.core.protocols import CommandResult, File, LimitReachedError, Sandbox, Task
from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.messages import Message

TESTS, SOLUTION, REWARDS = "/tests", "/solution", "/logs/verifier"
_SETUP_SECONDS = 600.0


@dataclass(frozen=True, kw_only=True)
class Script:
    """A folder with a `test.sh` or a `solve.sh`."""

    files: Sequence[File]
    variables: Mapping[str, str]
    seconds: float = math.inf
    user: str = ""
    lacking: Sequence[str] = ()  # Variables of the host.


@dataclass(frozen=True, kw_only=True)
class Stage:
    """What Harbor calls a step. Most tasks have one, without a name."""

    name: str
    prompt: str
    seconds: float
    user: str
    inputs: Sequence[File]  # For the workspace. A `setup.sh` among a named stage's is run.
    healthcheck: Healthcheck | None
    tests: Script
    solution: Script
    min_reward: float | Mapping[str, float] | None


@dataclass
class Trial:
    """It is also the task's grader."""

    machine: Machine
    stages: Sequence[Stage]
    inputs: Sequence[File]  # For the workspace of an image that was not built from them.
    healthcheck: Healthcheck | None
    strategy: str
    lacking: Sequence[str] = ()  # Variables of the host that it reads, and may not or cannot.
    _grades: list[Grade] = field(default_factory=list)
    _index: int = 0

    @property
    def stage(self) -> Stage:
        return self.stages[self._index]

    async def begin(self, sandbox: Sandbox) -> None:
        assert isinstance(sandbox, MachineSandbox)
        self._sandbox = sandbox
        if self.lacking:  # As on a worker whose environment is not the trainer's.
            raise SandboxError(f"The task reads {', '.join(self.lacking)}, which this process does not have.")
        try:
            await sandbox.steward("make_open", ["/logs/agent", "/logs/artifacts", REWARDS])
            self._images_tests = await sandbox.steward("listing", TESTS)
            if self.inputs:
                await sandbox.place(sandbox.workspace, self.inputs, sandbox.user)
            await self._until_healthy(self.healthcheck)
            await self._set_stage()
            await sandbox.account(self.stage.tests.user)  # A user that the image lacks is no fault of the policy.
        except (ToolError, LimitReachedError) as error:
            raise SandboxError(f"The task could not be set up: {error}") from error

    async def advance(self) -> bool:
        """Grades the stage, and sets the next one up if the agent has earned it."""
        await self._sandbox.stop_processes()
        self._grades.append(await self._verify())
        if not reaches(self._grades[-1], self.stage.min_reward):
            return False
        self._index += 1
        try:
            await self._sandbox.stop_processes()
            await self._sandbox.steward("reset", [TESTS, REWARDS], self._images_tests)
            await self._set_stage()
        except ToolError as error:  # The policy has acted, and so may be the cause.
            self._grades.append(grade_of(None, f"The step could not be set up: {error}"))
            return False
        return True

    async def solve(self, seconds: float) -> str:
        """Runs each stage's reference solution in the agent's place. Returns the end of what they wrote."""
        log = ""
        while True:
            own, allowed = self.stage.solution, min(seconds, self.stage.seconds)
            await self._sandbox.place(SOLUTION, own.files)
            result = await self._run(
                f"{SOLUTION}/solve.sh", allowed, {"DEBIAN_FRONTEND": "noninteractive", **own.variables}
            )
            log += _said(result, "The solution", allowed)[-2000:]
            log += "".join(f"It reads {name}, which is not set or not in tasks.variables.\n" for name in own.lacking)
            if self.stage is self.stages[-1] or not await self.advance():
                return log

    async def idle(self) -> None:
        """Goes as far as doing nothing leads."""
        with contextlib.suppress(LimitReachedError):
            while self.stage is not self.stages[-1] and await self.advance():
                pass

    async def __call__(self, task: Task, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
        if len(self._grades) == self._index:
            self._grades.append(await self._verify())
        return overall(self._grades, [stage.name for stage in self.stages], self.strategy, MAX_STORED_CHARS)

    async def _set_stage(self) -> None:
        sandbox, stage = self._sandbox, self.stage
        sandbox.user = await sandbox.account(stage.user)
        if stage.inputs:
            await sandbox.place(sandbox.workspace, stage.inputs, sandbox.user)
        if any(file.path == "setup.sh" for file in stage.inputs):
            if (result := await self._run("bash ./setup.sh", _SETUP_SECONDS)).exit_code != 0:
                raise ToolError(f"setup.sh exited with {result.exit_code}. {_said(result, 'It', _SETUP_SECONDS)}")
            await sandbox.keep_services()
        await self._until_healthy(stage.healthcheck)

    async def _verify(self) -> Grade:
        sandbox, tests = self._sandbox, self.stage.tests
        try:
            sandbox.user = await sandbox.account(tests.user)
            await sandbox.steward("reset", [TESTS, REWARDS], self._images_tests)
            await sandbox.place(TESTS, tests.files)
            result = await self._run(f"{TESTS}/test.sh", tests.seconds, tests.variables)
            written = await sandbox.steward("read", [f"{REWARDS}/reward.json", f"{REWARDS}/reward.txt"])
        except ToolError as error:
            return grade_of(None, f"Grading stopped: {error}")
        rewards = None if result.timed_out else parse_rewards(*written)
        missed = f"\nThe tests left no number in {REWARDS}/reward.txt, nor a reward or scores in reward.json."
        return grade_of(
            rewards, _said(result, "test.sh", tests.seconds) + missed * (not rewards and not result.timed_out)
        )

    async def _until_healthy(self, check: Healthcheck | None) -> None:
        """As Docker does: a failure in the starting period does not count."""
        started, failures = time.monotonic(), 0
        while check:
            is_early = time.monotonic() - started < check.start_period_sec
            if (result := await self._run(check.command, check.timeout_sec)).exit_code == 0:
                return
            if not is_early and (failures := failures + 1) >= check.retries:
                raise ToolError(f"its healthcheck failed: {check.command}\n{_said(result, 'It', check.timeout_sec)}")
            await asyncio.sleep(check.start_interval_sec if is_early else check.interval_sec)

    async def _run(self, script: str, seconds: float, variables: Mapping[str, str] | None = None) -> CommandResult:
        return await self._sandbox.run(["bash", "-c", f"exec 2>&1\n{script}"], seconds=seconds, env=variables)


@dataclass(frozen=True, kw_only=True)
class HarborTask(Task):
    trial: Trial


def trial_of(task: Task) -> Trial | None:
    return task.trial if isinstance(task, HarborTask) else None


def machine_of(task: Task) -> Machine | None:
    return task.trial.machine if isinstance(task, HarborTask) else None


def _said(result: CommandResult, subject: str, seconds: float) -> str:
    output = (result.stdout + result.stderr).decode(errors="replace")[-MAX_STORED_CHARS:]
    return output + f"\n{subject} was stopped after {seconds:g} seconds.\n" * result.timed_out
