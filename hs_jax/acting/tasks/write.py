"""Writes built-in tasks out in ClawGym's directory form."""

import json
from pathlib import Path

from hs_jax.acting.tasks.builtin.suite import BuiltinSuite
from hs_jax.acting.tasks.clawgym_folder import ENTRY
from hs_jax.core.errors import UserError

# ClawGym's own tools run reward.sh, and read the score from its last line.
_REWARD_SCRIPT = """\
#!/bin/bash
set -euo pipefail
python3 {workspace}/reward/check.py {workspace} |
  python3 -c 'import json, statistics, sys; print(statistics.fmean(json.load(sys.stdin).values()))'
"""


def write_tasks(suite: BuiltinSuite, out: Path) -> int:
    """Returns how many were written."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not empty. Name a new folder.")
    for task in map(suite.load, ids := suite.ids()):
        entry = {
            "task_id": task.id,
            "user_query": task.prompt,
            "metadata": task.metadata,
            "input_mount_dir": task.workspace,
        }
        contents = {
            ENTRY: f"{json.dumps(entry, indent=2)}\n".encode(),
            "reward/reward.sh": _REWARD_SCRIPT.format(workspace=task.workspace).encode(),
            **{f"input_files/{file.path}": file.content for file in task.files},
            **{f"solution/{file.path}": file.content for file in task.solution},
            **{file.path: file.content for file in task.grader_files},
        }
        for name, content in contents.items():
            path = out / task.id / name
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            except OSError as error:
                raise UserError(f"Cannot write {path}: {error.strerror}.") from error
    return len(ids)
