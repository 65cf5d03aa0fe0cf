"""A table of prompts, as data sets come: JSONL, CSV or Parquet. Its tasks have no workspace and no checker."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pydantic

from hs_jax.acting.chat.openai_format import WireMessage
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.needs import IMAGES
from hs_jax.acting.tasks.spreadsheet import column_names, read_table
from hs_jax.acting.tasks.suite import TaskSuite
from hs_jax.core.errors import UserError, did_you_mean, validated
from hs_jax.core.files.text import parse_json, read_rows
from hs_jax.core.protocols import Grader, Task
from hs_jax.core.terminal import warn
from hs_jax.core.trajectory.messages import Message

SPREADSHEETS, PARQUET = (".csv", ".tsv"), (".parquet", ".pq")
_PROMPTS = ("prompt", "question", "problem")
_INSTRUCTION = "instruction"  # A user's secret, as in tau-bench. Without a prompt, the user speaks first.
_MEDIA = ("image", "images", "videos")  # As TRL and verl call them.
_SPLIT = re.compile(r"(train|test|val|valid|validation|dev|eval)(-\d+-of-\d+.*)?")
_CHAT = pydantic.TypeAdapter(list[WireMessage])

Row = dict[str, Any]


class Table(TaskSuite):
    needs_extras = False

    def __init__(self, path: Path, grader: Grader | None, column: str, has_user: bool) -> None:
        # Data sets differ in their folders, and all call their files train and test.
        self.name = f"{path.parent.name}-{path.stem}" if _SPLIT.fullmatch(path.stem) else path.stem
        column = column.lower() if path.suffix.lower() in SPREADSHEETS else column
        self._path, self._user_opens = path, has_user and not column
        self._prompts = [column] if column else [*_PROMPTS, *[_INSTRUCTION] * has_user]
        self._rows = {f"row_{index:05d}": row for index, row in enumerate(_read(path, self._prompts))}
        if not grader:
            raise UserError(
                f"{path} has no checker. Name a function that gives the reward: --config.tasks.grader=FILE.py:NAME. "
                "If a mix gave this file options, such as @grader=, repeat them."
            )
        self._grader = grader
        if empty := [where for where, row in self._rows.values() if isinstance(row, dict) and row.get("answer") == ""]:
            warn(f"{len(empty)} rows have an empty answer, which any reply contains. The first is {empty[0]}.")

    def ids(self) -> list[str]:
        return list(self._rows)

    def load(self, task_id: str, backstage: Backstage) -> Task:
        where, row = self._rows[task_id]
        if not isinstance(row, dict):
            raise UserError(f"{where}: a task must be a JSON object.")
        column = _prompt_column([name for name in row if row[name] is not None], self._prompts, where)
        if any(row.get(name) for name in _MEDIA):
            return Task(task_id, "", self._grader, workspace="", metadata=row, needs=(IMAGES,))
        if self._user_opens and column == _INSTRUCTION:
            return Task(task_id, "", self._grader, workspace="", metadata=_columns(row))
        *history, last = _conversation(row[column], f"{where}: {column}")
        return Task(task_id, last.content, self._grader, workspace="", metadata=_columns(row), history=tuple(history))

    def kind_of(self, task_id: str) -> tuple[Any, ...]:
        """What decides whether a function can take the row's cells."""
        _, row = self._rows[task_id]
        cells = _columns(row).items() if isinstance(row, dict) else ()
        return tuple((name, type(cell), isinstance(cell, str) and cell.isdigit()) for name, cell in cells)

    def inputs(self) -> list[Path]:
        return [self._path]

    def where(self, task_id: str) -> str:
        return self._rows[task_id][0]


def _read(path: Path, prompts: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Text goes through the readers of all other inputs. They keep each value as it was written, and know its line."""
    if path.suffix.lower() in PARQUET:
        return _read_parquet(path)
    if path.suffix.lower() not in SPREADSHEETS:
        return read_rows(path)
    names = column_names(path, prompts)
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]}. Rename one.")
    # An empty answer would be found in every reply.
    return read_table(path, [_prompt_column(names, prompts, str(path)), *{"answer"}.intersection(names)])


def _read_parquet(path: Path) -> Iterator[tuple[str, Row]]:
    import pyarrow.parquet  # Not at the top, since it takes a while.

    try:
        rows = pyarrow.parquet.ParquetFile(path).read().to_pylist(maps_as_pydicts="strict")
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from error
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))


def _prompt_column(names: Sequence[str], prompts: Sequence[str], where: str) -> str:
    if found := next((name for name in prompts if name in names), None):
        return found
    raise UserError(
        f"{where} has no {' or '.join(prompts)}, only: {', '.join(names):.300}.{did_you_mean(prompts[0], names)} "
        "Name the prompt's column after the file, as in data.csv@prompt=COLUMN."
    )


def _conversation(prompt: Any, where: str) -> list[Message]:
    if isinstance(prompt, str) and re.match(r'\s*\[\s*{\s*"(role|content)"', prompt):  # As a CSV file holds a chat.
        with contextlib.suppress(ValueError):
            prompt = parse_json(prompt)
    if not isinstance(prompt, str | list):
        raise UserError(f"{where} must be text or a list of messages, not {prompt!r:.100}.")
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = [message.message() for message in validated(_CHAT.validate_python, chat, f"{where}:")]
    if not messages or messages[-1].role != "user":
        raise UserError(f"{where} must end with a message of the user, which the model answers.")
    if not messages[-1].content.strip():
        raise UserError(f"{where} is empty.")
    return messages


def _columns(row: Row) -> Row:
    """verl keeps the answer one level down."""
    rule = row.get("reward_model")
    truth = rule.get("ground_truth") if isinstance(rule, dict) else None
    return row if truth is None else {"ground_truth": truth, "answer": truth} | row
