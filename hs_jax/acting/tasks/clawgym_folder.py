"""ClawGym's directory form: a folder of tasks, each with `data_entry.json`, `reward/` and `input_files/`."""

from pathlib import Path

import pydantic

from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.checker import CheckerGrader, checker_inside
from hs_jax.acting.tasks.fields import (
    WORKSPACE,
    ClawGymRecord,
    parse_own_record,
    runnable,
    split_off_grader,
    workspace_path,
)
from hs_jax.acting.tasks.files import read_tree
from hs_jax.acting.tasks.suite import TaskSuite
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import read_json
from hs_jax.core.protocols import Task
from hs_jax.core.settings import TaskSettings

ENTRY = "data_entry.json"
_TASK_PARTS = (ENTRY, "reward", "input_files")


class _Entry(ClawGymRecord):
    user_query: str = pydantic.Field(min_length=1)
    input_mount_dir: str | None = None


def task_folders(split: Path) -> list[Path]:
    """Stray files and folders are passed over. One that holds any part of a task counts, so none is lost."""
    folders = (path for path in sorted(split.iterdir()) if not path.name.startswith((".", "__")))
    return [folder for folder in folders if any((folder / part).exists() for part in _TASK_PARTS)]


class ClawGymFolder(TaskSuite):
    """A task's id is its folder's name. `path` may also be a single task."""

    def __init__(self, path: Path, settings: TaskSettings) -> None:
        single = (path / ENTRY).is_file()
        self.name = (path.parent if single else path).name
        self._folders = {folder.name: folder for folder in ([path] if single else task_folders(path))}
        self._settings = settings

    def ids(self) -> list[str]:
        return list(self._folders)

    def load(self, task_id: str, backstage: Backstage | None = None) -> Task:
        folder = self._folders[task_id]
        where = str(folder / ENTRY)
        entry = parse_own_record(_Entry, read_json(folder / ENTRY), where)
        if entry.input_mount_dir and not (folder / "input_files").is_dir():
            raise UserError(f"{where} sets input_mount_dir, but {folder / 'input_files'} does not exist.")
        mount = workspace_path(entry.input_mount_dir or ".", where)
        inputs, hidden = split_off_grader(read_tree(folder / "input_files", mount))
        grader_files = runnable([*hidden, *read_tree(folder / "reward", "reward")], str(folder))
        solution = runnable(read_tree(folder / "solution", "."), str(folder / "solution"))
        if solution and not any(file.path == "solve.sh" for file in solution):
            raise UserError(f"{folder / 'solution'} has no solve.sh.")
        grader = self._grader({file.path: file.content for file in grader_files}, folder)
        parts = {"files": inputs, "grader_files": grader_files, "solution": solution}
        return entry.task(task_id, entry.user_query, grader, metadata=entry.metadata or {}, **parts)

    def inputs(self) -> list[Path]:
        return [path for folder in self._folders.values() for path in (folder, folder / ENTRY)]  # Either may be a link.

    def _grader(self, files: dict[str, bytes], folder: Path) -> CheckerGrader:
        formula, seconds = self._settings.score_formula, self._settings.grader_seconds
        script = files.get("reward/reward.sh")
        checker = checker_inside(script.decode(errors="replace")) if script else None
        if not checker and "reward/check.py" in files and (not script or formula == "bench"):
            checker = f"python3 {WORKSPACE}/reward/check.py {WORKSPACE}"
        if checker:
            return CheckerGrader(checker, formula, seconds, in_workspace=formula == "bench")
        if not (script or self._settings.grader):
            raise UserError(f"{folder} has neither reward/reward.sh nor reward/check.py. Or set tasks.grader.")
        return CheckerGrader(f"bash {WORKSPACE}/reward/reward.sh", "last_line", seconds)
