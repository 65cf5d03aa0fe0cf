"""JobBench: professional work on a folder of documents. A judge reads the output folder, one rubric at a time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pydantic

from hs_jax.acting.sandbox.files import is_folder
from hs_jax.acting.tasks import needs
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.checker import MAX_STORED_CHARS
from hs_jax.acting.tasks.evidence import copy_out, read_documents
from hs_jax.acting.tasks.fields import parse_record
from hs_jax.acting.tasks.files import read_tree
from hs_jax.acting.tasks.judge import Question, object_of
from hs_jax.acting.tasks.suite import TaskSuite, own_judge
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import read_json
from hs_jax.core.protocols import File, Sandbox, Task
from hs_jax.core.settings import Settings, TaskSettings
from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.messages import Message

_RUBRICS, _INSTRUCTIONS = "RUBRICS.json", "task_folder/TASK_INSTRUCTIONS.txt"
_SPLITS = {"dataset_easy": "easy", "easy": "easy", "dataset": "main", "main": "main"}
_SIZES = {"easy": 63, "main": 65}
_PROMPT = (
    f"Your assignment is in /workspace/{_INSTRUCTIONS}, with its reference files beside it. Read them and carry it "
    "out.\n\nOnly /workspace/output will be reviewed. Put the finished deliverables there, including any database or "
    "workbook that you were asked to change, and nothing else. Where sources conflict, say in the deliverables how you "
    "settled it. Keep all your files under /workspace. You may search the web."
)
_JUDGING = (
    "Decide whether the files that an agent delivered meet a rubric. Mark each numbered criterion, in order, as "
    "passed or not. Other words for the same thing are fine. The rubric is passed only if every criterion is."
)
_VISUAL = re.compile(r"\b(plot|figure|visuali[sz](ation|e)|heatmap|histogram|(scatter|bi)plot|diagram|q[- ]?q)\b", re.I)


class _Rubric(pydantic.BaseModel):
    rubric: str
    weight: float = pydantic.Field(0, allow_inf_nan=False)
    criterion: str | list[str] = []

    @property
    def criteria(self) -> list[str]:
        return [self.criterion] if isinstance(self.criterion, str) else self.criterion or [self.rubric]

    @property
    def is_visual(self) -> bool:
        return bool(_VISUAL.search(" ".join([self.rubric, *self.criteria])))

    def question(self, texts: dict[str, str], images: Sequence[str]) -> Question:
        count = len(self.criteria)
        numbered = [f"{number}. {criterion}" for number, criterion in enumerate(self.criteria, start=1)]
        mark = object_of(reasoning={"type": "string"}, passed={"type": "boolean"})
        schema = object_of(criteria={"type": "array", "items": mark, "minItems": count, "maxItems": count})
        instructions = "\n".join([_JUDGING, "", f"The rubric: {self.rubric}", *numbered])
        return Question(instructions, tuple(texts.items()), schema, images=tuple(images) * self.is_visual)


class _Rubrics(pydantic.BaseModel):
    rubrics: list[_Rubric] = pydantic.Field(
        min_length=1, validation_alias=pydantic.AliasChoices("rubrics", "evaluation_rubrics")
    )


class JobBench(TaskSuite):
    """`path` is a split, an occupation or one task. A task's id is `OCCUPATION/TASK`."""

    def __init__(self, path: Path, settings: TaskSettings) -> None:
        folders = _task_folders(path)
        occupations = {folder.parent for folder in folders if folder != path}
        self.unread = sorted(
            {task for held in occupations for task in held.glob("[!._]*/") if task.is_dir()} - {*folders}
        )
        splits = sorted({folder.parents[1] for folder in folders})
        if len(splits) > 1:  # Their tasks share names.
            raise UserError(f"{path} holds splits, not tasks. Name one or more of them: {','.join(map(str, splits))}")
        split = _SPLITS.get(splits[0].name, "") if splits else ""
        self.name, self.size = f"jobbench-{split}".rstrip("-"), _SIZES.get(split, 0)
        self._folders = {f"{folder.parent.name}/{folder.name}": folder for folder in folders}

    @staticmethod
    def is_at(path: Path) -> bool:
        return bool(_task_folders(path))

    def ids(self) -> list[str]:
        return list(self._folders)

    def load(self, task_id: str, backstage: Backstage) -> Task:
        folder = self._folders[task_id]
        rubrics = parse_record(_Rubrics, read_json(folder / _RUBRICS), str(folder / _RUBRICS)).rubrics
        if sum(rubric.weight for rubric in rubrics) <= 0:
            raise UserError(f"{folder / _RUBRICS}: no rubric has a weight, so every score would be 0.")
        if not (folder / _INSTRUCTIONS).is_file():
            raise UserError(f"{folder} has no {_INSTRUCTIONS}.")
        wanted = {
            needs.JUDGE: True,
            needs.DOCUMENTS: True,
            needs.JUDGE_IMAGES: any(rubric.is_visual for rubric in rubrics),
            needs.NETWORK: (folder / "files_required_to_search").is_dir(),
        }
        return Task(
            task_id,
            _PROMPT,
            JobBenchGrader(rubrics, backstage),
            # The task's card is left out, as it often gives the answers away.
            files=(*read_tree(folder / "task_folder", "task_folder"), File("output/.keep", b"")),
            workspace="/workspace",
            metadata={"category": folder.parent.name, "rubrics": [rubric.model_dump() for rubric in rubrics]},
            needs=tuple(need for need, is_wanted in wanted.items() if is_wanted),
        )

    def first_files(self, task_id: str, task: Task) -> list[File]:
        return [file for file in task.files if not is_folder(file)]

    def inputs(self) -> list[Path]:
        return list(self._folders.values())

    def deviations(self, settings: Settings) -> list[str]:
        offline = ["The sandbox has no network, and some tasks need outside facts."] * (not settings.sandbox.network)
        return [
            "The prompt and the conversion of files to text are ours, and workbooks are not recalculated.",
            *own_judge(settings, "Grok 4.3"),
            *offline,
        ]


def _task_folders(path: Path) -> list[Path]:
    found = (rubrics.parent for depth in range(5) for rubrics in path.glob("[!._]*/" * depth + _RUBRICS))
    return sorted(folder for folder in found if (folder / "task_folder").is_dir())


@dataclass(frozen=True)
class JobBenchGrader:
    rubrics: Sequence[_Rubric]
    backstage: Backstage

    async def __call__(self, task: Task, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
        if not (files := await copy_out(sandbox, "output", lambda path: path != ".keep")):
            return Grade(0.0, output="The output folder is empty.", formula="jobbench")
        texts, images = await read_documents(files, self.backstage)
        verdicts = await self.backstage.ask(*(rubric.question(texts, images) for rubric in self.rubrics))
        marks = [verdict["criteria"] for verdict in verdicts]
        passed = [all(mark["passed"] for mark in of_rubric) for of_rubric in marks]
        earned = sum(rubric.weight for rubric, ok in zip(self.rubrics, passed, strict=True) if ok)
        faults = [mark["reasoning"] for of_rubric in marks for mark in of_rubric if not mark["passed"]]
        scores = {f"rubric_{number}": float(ok) for number, ok in enumerate(passed, start=1)}
        reward = round(earned / sum(rubric.weight for rubric in self.rubrics), 4)
        return Grade(reward, scores, "\n".join(faults)[:MAX_STORED_CHARS], formula="jobbench")
