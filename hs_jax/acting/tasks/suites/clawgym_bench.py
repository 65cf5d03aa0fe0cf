"""ClawGym-Bench: ClawGym's JSONL form, scored 0.7 by a task's checker and 0.3 by a judge with its rules."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pydantic

from hs_jax.acting.chat.openai_format import MaybeQuoted
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.clawgym_jsonl import ClawGymJsonl
from hs_jax.acting.tasks.evidence import read_start
from hs_jax.acting.tasks.fields import parse_record, workspace_path
from hs_jax.acting.tasks.judge import Question, number_from, object_of
from hs_jax.acting.tasks.needs import JUDGE
from hs_jax.acting.tasks.suite import TaskSuite, own_judge
from hs_jax.core.errors import UserError
from hs_jax.core.protocols import Grader, Sandbox, Task
from hs_jax.core.settings import Settings, TaskSettings
from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.messages import Message

CODE_WEIGHT, RUBRIC_WEIGHT = 0.7, 0.3
_FILE = "benchmark_data.jsonl"
_MAX_FILE_CHARS = 20_000


class _Rule(pydantic.BaseModel):
    name: str
    file_path: str = pydantic.Field(min_length=1)
    scores: dict[Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)], str] = pydantic.Field(min_length=2)


class _Rules(pydantic.BaseModel):
    rules: Annotated[list[_Rule], MaybeQuoted]


class ClawGymBench(TaskSuite):
    name, size = "clawgym-bench", 200

    def __init__(self, path: Path, settings: TaskSettings) -> None:
        if not (file := path if path.is_file() else _file_in(path)):
            raise UserError(f"{path} has no {_FILE}. Name ClawGym-Bench's folder, or a JSONL file.")
        self._file, self._rows = file, ClawGymJsonl(file, dataclasses.replace(settings, score_formula="bench"))

    @staticmethod
    def is_at(path: Path) -> bool:
        return path.name == _FILE or bool(_file_in(path))

    def ids(self) -> list[str]:
        return self._rows.ids()

    def later_metadata(self, task_id: str) -> list[str]:
        return self._rows.later_metadata(task_id)

    def load(self, task_id: str, backstage: Backstage) -> Task:
        task, where = self._rows.load(task_id), f"{self._file}, {task_id}"
        if not (rules := parse_record(_Rules, {"rules": task.metadata.get("rule")}, where).rules):
            return task
        paths = tuple(dict.fromkeys(workspace_path(rule.file_path, where) for rule in rules))
        return dataclasses.replace(
            task, grader=CheckerAndRubric(task.grader, rules, paths, backstage), needs=(*task.needs, JUDGE)
        )

    def inputs(self) -> list[Path]:
        return [self._file]

    def deviations(self, settings: Settings) -> list[str]:
        ported = (
            "The scoring follows third-party ports of the benchmark, not its own code. A failed checker counts as 0."
        )
        return [ported, *own_judge(settings, "not known")]


def _file_in(folder: Path) -> Path | None:
    return next(filter(Path.is_file, (folder / _FILE, folder / "data" / _FILE)), None)


@dataclass(frozen=True)
class CheckerAndRubric:
    checker: Grader
    rules: Sequence[_Rule]
    paths: Sequence[str]
    backstage: Backstage

    async def __call__(self, task: Task, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
        evidence = [(path, await _text_of(sandbox, path)) for path in self.paths]  # Before the checker's files go in.
        code = await self.checker(task, sandbox, transcript)
        rules = {f"criterion_{number}": rule for number, rule in enumerate(self.rules, start=1)}
        ranges = {key: number_from(min(rule.scores), max(rule.scores)) for key, rule in rules.items()}
        instructions = [
            "Grade the files that an agent wrote for a task. Give each criterion the score that fits it best.",
            f"The task:\n{task.prompt}",
            *(f"{key}: {rule.name}, in {rule.file_path}\n{_anchors(rule)}" for key, rule in rules.items()),
        ]
        schema = object_of(scores=object_of(**ranges))
        [verdict] = await self.backstage.ask(Question("\n\n".join(instructions), tuple(evidence), schema, 0.6))
        marks = {key: float(verdict["scores"][key]) for key in rules}
        rubric = sum(marks.values()) / sum(max(rule.scores) for rule in self.rules)
        scores = code.scores | marks | {"code": code.reward, "rubric": rubric}
        reward = CODE_WEIGHT * code.reward + RUBRIC_WEIGHT * rubric
        return dataclasses.replace(code, reward=reward, scores=scores, formula="bench+rubric")


async def _text_of(sandbox: Sandbox, path: str) -> str:
    content = await read_start(sandbox, path, 4 * _MAX_FILE_CHARS)
    return "[This file does not exist.]" if content is None else content.decode(errors="replace")[:_MAX_FILE_CHARS]


def _anchors(rule: _Rule) -> str:
    return "\n".join(f"- {score:g}: {description}" for score, description in sorted(rule.scores.items()))
