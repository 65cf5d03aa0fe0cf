"""Runs the commands that verify a Claw-Eval task. Of all that the agent did, they see only a copy of its workspace."""

import json
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from hs_jax.acting.sandbox.files import copy_workspace, put_files
from hs_jax.acting.tasks.backstage import Backstage, program
from hs_jax.core.errors import ToolError
from hs_jax.core.protocols import File, Sandbox, Task

# These are measured against their inputs. In the other tasks, changing the inputs may be the work.
_FIXED_INPUTS = ("T100_reverse_decoder", "T102_xss_filter")


async def verify(
    task: Task, agents: Sandbox, backstage: Backstage, commands: Sequence[str], seconds: float
) -> dict[str, Any]:
    """What the owners' graders call a snapshot."""
    if not commands:
        return {}
    snapshot, sandbox = {}, await backstage.open_sandbox(task.workspace)
    await copy_workspace(agents, sandbox)
    for command in commands:
        await _restore(task, sandbox)  # Each time, since a command may run the agent's code.
        result = await sandbox.run(["sh", "-c", command], seconds=seconds, env={"PYTHONNOUSERSITE": "1"})
        stdout, stderr = (stream.decode(errors="replace") for stream in (result.stdout, result.stderr))
        code, stdout = (-1, "") if result.timed_out else (result.exit_code, stdout)
        snapshot[f"cmd:{command}"] = {"exit_code": code, "stdout": stdout, "stderr": stderr}
    return snapshot


async def _restore(task: Task, sandbox: Sandbox) -> None:
    await sandbox.stop_processes()
    inputs = task.files if task.id in _FIXED_INPUTS else ()
    files = [*inputs, *task.grader_files]
    folders = sorted({".", *(str(folder) for file in files for folder in PurePosixPath(file.path).parents)})
    await put_files(sandbox, [File(f"{folder}/", b"") for folder in folders])  # In place of any file or link.
    listed = await sandbox.run(["python3", "-I", "-c", program("shadows"), *folders], seconds=60)
    if listed.exit_code != 0:
        raise ToolError(f"The workspace could not be listed: {listed.stderr.decode(errors='replace')}")
    shadows = set(json.loads(listed.stdout)) - {*folders, *(file.path for file in task.files)}
    replaced = {*(file.path.partition("/")[0] for file in inputs), *(file.path for file in task.grader_files)}
    await put_files(sandbox, files, replacing=[*shadows, *replaced])
