"""What a workdir holds, apart from its episodes: the config, the metrics and each evaluation's scores."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import BaseModel, FiniteFloat, TypeAdapter

from hs_jax.analysis.report.harnesses import FAMILIAR, HELD_OUT, WHITE_BOX, added_levels, setting_of
from hs_jax.analysis.statistics import Cells
from hs_jax.core.config import flatten
from hs_jax.core.errors import UserError
from hs_jax.core.redaction import without_url_secrets
from hs_jax.core.trajectory.store import EPISODE_LOG
from hs_jax.workdir.folder import Folder

EPISODES = f"episodes/{EPISODE_LOG}"


class Record(BaseModel):
    command: str
    config: dict[str, Any]
    trained_under: list[str] = []
    fingerprints: dict[str, str] = {}


class Step(BaseModel, extra="allow"):
    step: int


@dataclass(frozen=True, slots=True)
class Outcome:
    task: str
    harness: str
    status: str
    reward: FiniteFloat | None


class Suite(BaseModel):
    official: bool
    deviations: list[str] = []


class TaskNotes(BaseModel):
    suites: dict[str, Suite] = {}
    categories: dict[str, str] = {}
    skipped: dict[str, str] = {}


_RECORD, _STEP, _OUTCOME, _NOTES = TypeAdapter(Record), TypeAdapter(Step), TypeAdapter(Outcome), TypeAdapter(TaskNotes)


class Evaluation:
    """The scores of one model. `cells` holds the mean over runs for each of `tasks` and `harnesses`."""

    def __init__(self, name: str, step: int, folder: Folder, outcomes: Iterable[Outcome], record: Record) -> None:
        self.name, self.step, self.folder, self.trained_under = name, step, folder, record.trained_under
        self.added_levels = added_levels(record.fingerprints)
        self.notes = folder.record("tasks.json", _NOTES) or TaskNotes()
        self.is_finished = record.command == "serve" or "summary.json" in folder.names()
        self.rewards: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.failures: dict[str, int] = defaultdict(int)
        for outcome in outcomes:
            if outcome.reward is None:
                self.failures[outcome.status] += 1
            else:
                self.rewards[outcome.task, outcome.harness].append(outcome.reward)
        self.tasks, self.harnesses = (sorted({cell[axis] for cell in self.rewards}) for axis in (0, 1))
        # In the evaluation's own order where that is known, so that the intervals are those of summary.json.
        places = {task: place for place, task in enumerate(self.notes.categories)}
        self.tasks.sort(key=lambda task: places.get(task, len(places)))
        self.scored = sum(map(len, self.rewards.values()))
        self.cells = self.cells_of(self.tasks, self.harnesses)

    def cells_of(self, tasks: Sequence[str], harnesses: Sequence[str]) -> Cells:
        rows = ((self.rewards.get((task, name)) for name in harnesses) for task in tasks)
        means = [fmean(rewards) if rewards else np.nan for row in rows for rewards in row]
        return np.array(means).reshape(len(tasks), len(harnesses))

    def category_of(self, task: str) -> str:
        return self.notes.categories.get(task) or suite_of(task)

    @functools.cached_property
    def settings(self) -> dict[str, list[int]]:
        """The columns of `cells` in each setting: first the component space, then agents, then perturbations."""
        columns = positions(setting_of(name, self.trained_under) for name in self.harnesses)
        order = sorted(columns, key=lambda name: (name not in (FAMILIAR, HELD_OUT, WHITE_BOX), name[:1] == "+", name))
        return {name: columns[name] for name in order}


@dataclass(frozen=True)
class Run:
    name: str
    folder: Folder
    record: Record
    metrics: Sequence[Mapping[str, Any]] = ()
    evaluations: list[Evaluation] = field(default_factory=list)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return without_url_secrets(flatten(self.record.config))

    @property
    def is_training(self) -> bool:
        return self.record.command in ("train", "sft")

    @property
    def model(self) -> str:
        return self.config.get("endpoint.model" if self.config.get("endpoint.url") else "model.path", "")

    @property
    def ends(self) -> list[Evaluation]:
        """The first and the last evaluation, which a report looks into. The others are points on a curve."""
        return self.evaluations[:1] + self.evaluations[1:][-1:]


def suite_of(task: str) -> str:
    return task.partition("/")[0] if "/" in task else "tasks"


def positions(keys: Iterable[str]) -> dict[str, list[int]]:
    found = defaultdict(list)
    for index, key in enumerate(keys):
        found[key].append(index)
    return dict(found)


def numbered_steps(folder: Folder) -> dict[int, str]:
    """The names in a folder that belong to a step."""
    return {int(match[1]): name for name in folder.names() if (match := re.fullmatch(r"step_(\d+)(\.jsonl)?", name))}


def read_runs(locations: Sequence[str]) -> list[Run]:
    """Each is named by as much of the end of its path as tells it from the others."""
    folders = {str(folder.path): folder for folder in map(Folder.at, locations)}
    paths, depth = [path.split("/") for path in folders], 1
    while len({tuple(parts[-depth:]) for parts in paths}) < len(paths):
        depth += 1
    runs = [_read_run("/".join(parts[-depth:]), folder) for parts, folder in zip(paths, folders.values(), strict=True)]
    # A base model takes the settings of the trained one, or their scores would stand in different columns.
    known = next((run.record.trained_under for run in runs if run.record.trained_under), [])
    for evaluation in (evaluation for run in runs for evaluation in run.evaluations):
        evaluation.trained_under = evaluation.trained_under or known
    return runs


def _read_run(name: str, folder: Folder) -> Run:
    if (record := folder.record("config.json", _RECORD)) is None:
        raise UserError(
            f"{folder.path} is not a workdir: it has no config.json that hs-jax wrote. "
            "Name the --workdir of train, sft, eval or serve."
        )
    run = Run(name, folder, record, [row.model_dump() for row in folder.rows("metrics.jsonl", _STEP)])
    parts = [(name, run.config.get("model.step", 0), folder)]
    if run.is_training:
        steps = sorted(numbered_steps(folder / "eval").items())
        parts = [(f"{name}, step {step}", step, folder / "eval" / part) for step, part in steps]
    for title, step, part in parts:
        outcomes = part.rows(EPISODES if record.command == "serve" else "results.jsonl", _OUTCOME)
        evaluation = Evaluation(title, step, part, outcomes, record)
        if evaluation.scored or evaluation.failures:
            run.evaluations.append(evaluation)
    return run
