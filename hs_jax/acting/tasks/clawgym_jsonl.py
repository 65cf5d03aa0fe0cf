"""ClawGym's JSONL form: one task a line, with its checker among its `input_files`."""

import re
from pathlib import Path
from typing import Any

import pydantic

from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.checker import CheckerGrader
from hs_jax.acting.tasks.fields import (
    WORKSPACE,
    ClawGymRecord,
    as_first_split,
    inline_file,
    parse_own_record,
    runnable,
    split_off_grader,
    workspace_path,
)
from hs_jax.acting.tasks.suite import TaskSuite
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import read_rows
from hs_jax.core.protocols import File, Task
from hs_jax.core.settings import TaskSettings

_ID_LINE = re.compile(r"^[ \t]*id:[ \t]*(\S.*)", re.MULTILINE)


class _InputFile(pydantic.BaseModel):
    file_path: str = pydantic.Field(min_length=1)
    content: str

    @pydantic.model_validator(mode="before")
    @classmethod
    def _a_folder_needs_no_content(cls, given: Any) -> Any:
        is_folder = isinstance(given, dict) and str(given.get("file_path")).endswith("/")
        return given | {"content": given.get("content") or ""} if is_folder else given


class _Row(ClawGymRecord):
    model_config = pydantic.ConfigDict(extra="allow")

    prompt: str = pydantic.Field(min_length=1)
    input_files: list[_InputFile] | None = None
    hook_code: str | None = None
    origin_template: str | None = None
    rules: Any = None
    rule: Any = None
    macro_category: str | None = None
    solution: str | None = None


class ClawGymJsonl(TaskSuite):
    def __init__(self, path: Path, settings: TaskSettings) -> None:
        self.name = path.stem
        self._path, self._settings = path, settings
        self._rows: dict[str, tuple[str, _Row]] = {}
        for index, (where, value) in enumerate(read_rows(path)):
            row = parse_own_record(_Row, value, where)
            named = _ID_LINE.search(row.origin_template or "")
            task_id = named[1].rstrip() if named else f"task_{index:05d}"
            # Generated tasks share templates. Each is kept, told apart by its row.
            self._rows[f"{task_id}_{index:05d}" if task_id in self._rows else task_id] = where, row
        self._modified = path.stat().st_mtime

    def ids(self) -> list[str]:
        return list(self._rows)

    def load(self, task_id: str, backstage: Backstage | None = None) -> Task:
        where, row = self._rows[task_id]
        inputs, hidden = split_off_grader(
            [inline_file(file.file_path, file.content, where, self._modified) for file in row.input_files or []]
        )
        command = (row.hook_code or "").strip().replace("\r\n", "\n")
        if not command:
            checkers = [file.path for file in hidden if file.path.lower() in ("reward/test.py", "reward/check.py")]
            if checkers:
                command = f"python3 {checkers[0]} {WORKSPACE}"
            elif not self._settings.grader:
                raise UserError(f"{where}: the task has no hook_code and no reward/test.py. Or set tasks.grader.")
        grader = CheckerGrader(command, self._settings.score_formula, self._settings.grader_seconds, True)
        solution = runnable(
            [inline_file("solve.sh", row.solution, where, self._modified)] if row.solution else [], where
        )
        metadata = {"category": row.macro_category or "", "grading_type": "automated"} | (row.metadata or {})
        if rules := row.rules or row.rule:
            metadata["rule"] = rules
        metadata |= {name: (row.model_extra or {})[name] for name in self.later_metadata(task_id)}
        parts = {"files": inputs, "grader_files": runnable(hidden, where), "solution": solution}
        return row.task(task_id, row.prompt, grader, metadata=metadata, **parts)

    def first_files(self, task_id: str, task: Task) -> list[File]:
        where, row = self._rows[task_id]
        listed = row.input_files or []
        return as_first_split([File(workspace_path(file.file_path, where), file.content.encode()) for file in listed])

    def where(self, task_id: str) -> str:
        return self._rows[task_id][0]

    def later_metadata(self, task_id: str) -> list[str]:
        """Other fields, which reach the grader there."""
        _, row = self._rows[task_id]
        taken = ("category", "grading_type", *(row.metadata or {}))
        return [name for name in row.model_extra or {} if name not in taken]

    def inputs(self) -> list[Path]:
        return [self._path]
