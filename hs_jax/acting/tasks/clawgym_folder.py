"""ClawGym's directory form: a folder of tasks, each with `data_entry.json`, `reward/` and `input_files/`."""

import re
from collections.abc import Iterator
from pathlib import Path

import pydantic

from hs_jax.acting.sandbox.files import is_folder
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.checker import CheckerGrader, checker_inside
from hs_jax.acting.tasks.fields import (
    WORKSPACE,
    ClawGymRecord,
    as_first_split,
    parse_own_record,
    runnable,
    split_off_grader,
    workspace_path,
)
from hs_jax.acting.tasks.files import read_tree
from hs_jax.acting.tasks.suite import TaskSuite
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import is_stray, read_json
from hs_jax.core.protocols import File, Task
from hs_jax.core.settings import TaskSettings

ENTRY = "data_entry.json"
_TASK_PARTS = (ENTRY, "reward", "input_files")
_LIKE_A_PART = re.compile(r"data[-_ ]?entry\.json|reward|input[-_ ]?files", re.IGNORECASE)
_SPELLINGS = {"input_files": r"input[-_ ]?(file)?s?", "reward": "rewards?", "solution": "solutions?"}


class _Entry(ClawGymRecord):
    user_query: str = pydantic.Field(min_length=1)
    input_mount_dir: str | None = None


def task_folders(split: Path) -> list[Path]:
    """Stray files and folders are passed over. One that holds any part of a task counts, so none is lost."""
    return [folder for folder in _entries(split) if any((folder / part).exists() for part in _TASK_PARTS)]


def _holds_a_part(folder: Path) -> bool:
    return any(_LIKE_A_PART.fullmatch(path.name) for path in folder.iterdir())


def _deeper_tasks(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """`seen` keeps links from leading in circles, or to a task a second time."""
    for path in filter(Path.is_dir, _entries(folder)):
        if (real := path.resolve()) not in seen:
            seen.add(real)
            yield from [path] if _holds_a_part(path) else _deeper_tasks(path, seen)


def _entries(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if not (path.name.startswith((".", "__")) or is_stray(path))]


def _parts(folder: Path) -> tuple[dict[str, Path], list[Path]]:
    """Each under its own name, or else under one such as `Input_Files` or `inputs`. And what is no part."""
    entries, parts = {path.name: path for path in _entries(folder) if path.name != ENTRY}, {}
    for part, spelling in _SPELLINGS.items():
        others = (name for name, path in entries.items() if re.fullmatch(spelling, name.lower()) and path.is_dir())
        parts[part] = entries.pop(part if part in entries else next(others, part), folder / part)
    return parts, [path for path in entries.values() if path.stem.upper() != "README"]


class ClawGymFolder(TaskSuite):
    """A task's id is the way to its folder from `path`, which may also be a single task."""

    def __init__(self, path: Path, settings: TaskSettings) -> None:
        single = (path / ENTRY).is_file()
        self.name = (path.parent if single else path).name
        self._folders = {folder.name: folder for folder in ([path] if single else task_folders(path))}
        seen = {folder.resolve() for folder in (path, *self._folders.values())}
        deeper = list(_deeper_tasks(path, seen)) if self._folders and not single else []
        self._folders |= {str(folder.relative_to(path)): folder for folder in deeper if (folder / ENTRY).is_file()}
        partial = [folder for folder in deeper if not (folder / ENTRY).is_file()]
        self.unread = partial + [entry for folder in self._folders.values() for entry in _parts(folder)[1]]
        self._settings = settings

    def ids(self) -> list[str]:
        return list(self._folders)

    def load(self, task_id: str, backstage: Backstage | None = None) -> Task:
        folder = self._folders[task_id]
        where, (paths, _) = str(folder / ENTRY), _parts(folder)
        entry = parse_own_record(_Entry, read_json(folder / ENTRY), where)
        if entry.input_mount_dir and not paths["input_files"].is_dir():
            raise UserError(f"{where} sets input_mount_dir, but {folder / 'input_files'} does not exist.")
        mount = workspace_path(entry.input_mount_dir or ".", where)
        inputs, hidden = split_off_grader(read_tree(paths["input_files"], mount))
        grader_files = runnable([*hidden, *read_tree(paths["reward"], "reward")], str(folder))
        solution = runnable(read_tree(paths["solution"], "."), str(paths["solution"]))
        if solution and not any(file.path == "solve.sh" for file in solution):
            raise UserError(f"{paths['solution']} has no solve.sh.")
        grader = self._grader({file.path: file.content for file in grader_files}, folder)
        parts = {"files": inputs, "grader_files": grader_files, "solution": solution}
        return entry.task(task_id, entry.user_query, grader, metadata=entry.metadata or {}, **parts)

    def first_files(self, task_id: str, task: Task) -> list[File] | None:
        if "/" in task_id:
            return None
        folder, files = self._folders[task_id], [*task.files, *task.grader_files]
        is_respelt = any(path.name != part for part, path in _parts(folder)[0].items())
        if is_respelt or not all(file.path.startswith("reward/") for file in task.grader_files):
            mount = workspace_path(read_json(folder / ENTRY).get("input_mount_dir") or ".", "")
            files = as_first_split([*read_tree(folder / "input_files", mount), *read_tree(folder / "reward", "reward")])
        return [file for file in files if not is_folder(file)]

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
