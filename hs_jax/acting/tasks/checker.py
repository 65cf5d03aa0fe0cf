"""Grades a workspace with a task's own checker, inside the sandbox, the way ClawGym does."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from hs_jax.acting.sandbox.files import put_files
from hs_jax.acting.tasks.scores import SCORE_RULE, bench_score, last_line_score, wrapper_score
from hs_jax.acting.tasks.transcripts import canonical, openclaw_events
from hs_jax.core.errors import ToolError
from hs_jax.core.protocols import File, Sandbox, Task
from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.messages import Message, final_reply

MAX_STORED_CHARS = 8000
_EXPECTED = {
    "wrapper": "Print one JSON value, a number or an object of numbers, and all else to stderr.",
    "bench": "Print a JSON object of numbers.",
    "last_line": "Print a number last.",
}
_PAYLOAD = ".openclaw_reward_payload.json"
_WRAPPER = re.compile(r"#!.*\nset -euo pipefail\s+(?P<checker>.+?) \| python3 -c '(?P<averaging>.*)'\s*")
_AVERAGING_DIGEST = "9c97d5005bdb2aa8f40027c0fc19fca7"  # Of the one-line program in ClawGym's own reward.sh.


def checker_inside(reward_script: str) -> str | None:
    """The checker's command line, if this is ClawGym's stock wrapper, which would swallow the sub-scores."""
    match = _WRAPPER.fullmatch(reward_script)
    if match and hashlib.sha256(match["averaging"].encode()).hexdigest().startswith(_AVERAGING_DIGEST):
        return match["checker"]
    return None


@dataclass(frozen=True)
class CheckerGrader:
    command: str
    formula: Literal["wrapper", "bench", "last_line"]
    seconds: float
    in_workspace: bool = False  # The RL wrapper runs from /, and Bench from the workspace.

    async def __call__(self, task: Task, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
        payload = File(_PAYLOAD, json.dumps(_payload(task, transcript)).encode())
        folders = {"reward", *(file.path.partition("/")[0] for file in task.grader_files)}
        try:
            # Deleted, not merged into: a module that the agent left in reward/ would shadow an import.
            await put_files(sandbox, [*task.grader_files, payload], replacing=[*folders, _PAYLOAD])
        except ToolError as error:
            return Grade(0.0, output=str(error), crashed=True, formula=self.formula)
        result = await sandbox.run(
            ["bash", "-c", self.command],
            seconds=self.seconds,
            cwd=None if self.in_workspace else "/",
            # Without PYTHONNOUSERSITE, a file under ~/.local would run inside the checker.
            env={"OPENCLAW_REWARD_PAYLOAD": f"{sandbox.workspace}/{_PAYLOAD}", "PYTHONNOUSERSITE": "1"},
        )
        stdout, stderr = result.stdout.decode(errors="replace"), result.stderr.decode(errors="replace")
        output = (stdout + stderr)[-MAX_STORED_CHARS:]
        if result.timed_out:
            scored, output = None, f"{output}\nThe checker was stopped after {self.seconds:g} seconds."
        elif self.formula == "bench":
            # A traceback may quote the agent's files, so a JSON object in it is no score.
            scored = bench_score(stdout, stderr if result.exit_code == 0 else "")
        elif result.exit_code != 0:
            scored = None
        else:
            scored = wrapper_score(stdout) if self.formula == "wrapper" else last_line_score(stdout)
        if not scored and result.exit_code == 0:
            output += f"\nThat is no score. {_EXPECTED[self.formula]} {SCORE_RULE}"
        reward, parts = scored or (0.0, {})
        return Grade(reward, parts, output, crashed=scored is None, formula=self.formula)


def _payload(task: Task, transcript: Sequence[Message]) -> dict[str, Any]:
    return {
        "task_id": task.id,
        "user_query": task.prompt,
        "metadata": dict(task.metadata),
        "final_message": final_reply(transcript),
        "transcript": openclaw_events(transcript, canonical),
    }
