"""What a trial's folder, as Harbor writes it, says of an episode beside its trajectory."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, FiniteFloat, TypeAdapter

from hs_jax.core.errors import UserError, validated
from hs_jax.core.files.text import read_json, read_text
from hs_jax.core.trajectory.atif.steps import file_within
from hs_jax.core.trajectory.episode import UNSCORED, Grade, Status

_RESULT, _TRAJECTORY = "result.json", "agent/trajectory.json"
_REWARDS = TypeAdapter(dict[str, FiniteFloat])
_STATUSES = {  # By the name of the exception. The first that matches holds.
    "^AgentTimeout": Status.TIME_LIMIT,
    "^(Context|Output)(Window|Token|Length)Exceeded": Status.TOKEN_LIMIT,
    "SafetyRefusal|ContentPolicyViolation": Status.REFUSED,
    "^NonZeroAgentExitCode": Status.AGENT_CRASHED,
    "^Verifier|^RewardFile": Status.JUDGE_ERROR,
    "Environment|Sandbox|Setup|Healthcheck|MemoryLimit": Status.SANDBOX_ERROR,
    "Api|API|RateLimit|Server|Unavailable|Connection|Authentication|Model|BadRequest": Status.ENGINE_ERROR,
    "": Status.WORKER_ERROR,
}


class _Failure(BaseModel):
    exception_type: str
    exception_message: str = ""

    @property
    def status(self) -> Status:
        return next(status for pattern, status in _STATUSES.items() if re.search(pattern, self.exception_type))


class _Named(BaseModel):
    name: str


class _Agent(_Named):
    model_info: _Named | None = None


class _Verdict(BaseModel):
    rewards: dict[str, FiniteFloat] | None = None


class _Stage(BaseModel):
    step_name: str
    exception_info: _Failure | None = None


class _Result(BaseModel):
    task_name: str
    agent_info: _Agent | None = None
    verifier_result: _Verdict | None = None
    exception_info: _Failure | None = None
    step_results: list[_Stage] | None = None


class Outcome(NamedTuple):
    status: Status
    grade: Grade | None = None
    error: str = ""


class Trial:
    def __init__(self, folder: Path) -> None:
        self.folder, self.notes = folder, set[str]()
        if file := file_within(folder, _RESULT):
            self._result = validated(_Result.model_validate, read_json(file), f"{file} is no result of a Harbor trial.")
        else:
            self.notes.add(f"A trial without {_RESULT} is named by its folder, and scored by its verifier's files")
            task = folder.resolve().name.rsplit("__", 1)[0]  # Harbor adds a random ending.
            self._result = _Result(task_name=task, verifier_result=_Verdict(rewards=_rewards_in_files(folder)))
        agent, self.task = self._result.agent_info, self._result.task_name
        self.agent, self.model = (
            agent.name if agent else "",
            agent.model_info.name if agent and agent.model_info else "",
        )

    @property
    def trajectories(self) -> list[Path]:
        """A task with several steps has one for each."""
        stages = [stage.step_name for stage in self._result.step_results or ()]
        stages = stages or sorted(path.name for path in self.folder.glob("steps/*"))
        names = [f"steps/{stage}/{_TRAJECTORY}" for stage in stages] or [_TRAJECTORY]
        found = [file for name in names if (file := file_within(self.folder, name))]
        if len(found) < len(names):
            self.notes.add(f"A trial lacks {_TRAJECTORY}, so only its outcome is known")
        return found

    def outcome(self, has_acted: bool) -> Outcome:
        """As in a run, a reward counts after what the policy can cause, and not after a failure of infrastructure."""
        result = self._result
        failures = [one.exception_info for one in (result, *(result.step_results or ())) if one.exception_info]
        error = "\n".join(f"{one.exception_type}: {one.exception_message}" for one in failures)
        statuses = [*(failure.status for failure in failures), Status.COMPLETED]
        status = next((status for status in statuses if status in UNSCORED), statuses[0])
        if status == Status.AGENT_CRASHED and not has_acted:
            status = Status.SANDBOX_ERROR
        if status in UNSCORED:
            return Outcome(status, error=error)
        scores = dict(result.verifier_result.rewards or {}) if result.verifier_result else {}
        if "reward" in scores:
            return Outcome(status, Grade(scores.pop("reward"), scores), error)
        if len(scores) == 1:
            return Outcome(status, Grade(sum(scores.values()), scores), error)
        if scores:
            self.notes.add("A trial with several rewards, of which none is called `reward`, has no score")
        return Outcome(Status.UNREWARDED, error=error)


def is_trial(folder: Path) -> bool:
    """A job has a result.json too, which lists its trials' names at most."""
    if (folder / "trial.log").is_file() or (folder / _TRAJECTORY).is_file():
        return True
    with contextlib.suppress(UserError):  # The folder may have nothing to do with Harbor.
        result = read_json(file) if (file := file_within(folder, _RESULT)) else None
        return isinstance(result, dict) and "trial_name" in result
    return False


def trial_around(file: Path) -> Path | None:
    """The trial in whose `agent` folder, or in that of one of whose steps, a trajectory lies."""
    parents = file.resolve().parents
    if parents[0].name != "agent":
        return None
    folder = parents[3] if len(parents) > 3 and parents[2].name == "steps" else parents[1]
    return folder if is_trial(folder) else None


def _rewards_in_files(folder: Path) -> dict[str, float]:
    if file := file_within(folder, "verifier/reward.json"):
        rewards = read_json(file) if read_text(file).strip() else {}
    elif file := file_within(folder, "verifier/reward.txt"):
        rewards = {"reward": text} if (text := read_text(file).strip()) else {}
    else:
        return {}
    return validated(_REWARDS.validate_python, rewards, f"{file} holds no valid reward.")
