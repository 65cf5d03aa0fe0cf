"""What lies where in a workdir, and what its records hold. `docs/workdir.md` says the same for users."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, AliasChoices, BaseModel, Field, FiniteFloat

from hs_jax.core.files.formats import Format
from hs_jax.core.settings import Settings
from hs_jax.core.trajectory import store

SOURCE = "the file of "  # It starts the fingerprint of a grader's code, which a resume may change.
TOOL_SYNTAX = "model.tool_syntax"  # Its fingerprint is the name of the syntax that the run used.
CONFIG, METRICS, REPORT = "config.json", "metrics.jsonl", "report.html"
CHECKPOINTS, COMPILED, TENSORBOARD = "checkpoints", "compiled", "tensorboard"
START = "start"  # A branch's copy of the weights that it began with.
BEST = "best.json"
MODEL = "model"  # The config and tokenizer, so that an export needs nothing else.
EPISODES, EVALUATIONS = (
    "episodes",
    "eval",
)  # In training, each has an entry for a step.

# The files of one evaluation. `hs-jax eval` has them at the top.
EPISODE_LOG = f"{EPISODES}/{store.EPISODE_LOG}"
RESULTS, BEHAVIOURS, TASKS, SANDBOX = "results.jsonl", "behaviours.jsonl", "tasks.json", "sandbox.json"
SUMMARY = "summary.json"  # It marks the evaluation as finished.


def step_name(step: int) -> str:
    return f"step_{step:06d}"


def task_fingerprints(key: str, digests: Mapping[str, str]) -> dict[str, str]:
    """Of each task that the config key names, so that a refusal to resume can say which has changed."""
    return {f"{key} has {task}": digest for task, digest in digests.items()}


def task_digests(key: str, fingerprints: Mapping[str, str]) -> dict[str, str]:
    """The inverse. Empty for a run of the first release."""
    start = f"{key} has "
    return {name.removeprefix(start): digest for name, digest in fingerprints.items() if name.startswith(start)}


@dataclass(frozen=True)
class Change:
    """Of a setting, on a resume."""

    step: int  # The last that was trained with the old value.
    key: str
    old: Any
    new: Any


@dataclass(frozen=True)
class Parent:
    """What a branch knows of the workdir that its `model.path` names, so that it can do without it."""

    step: int
    fingerprint: str
    trained_under: Sequence[str] = ()
    lineage: Sequence[tuple[str, int]] = ()  # The command and seed of that run, and of those that it starts from.


@dataclass(frozen=True)
class RunRecord:
    command: str  # Such as train or eval.
    config: dict[str, Any]
    fingerprints: dict[str, str] = field(default_factory=dict)  # Of what the config only points at.
    trained_under: Sequence[str] = ()  # Harnesses, of this run and of those that it starts from.
    dtype: str = "auto"  # The one chosen, if the run computes anything here.
    directory: str = ""  # Where a training's relative paths start.
    changes: Sequence[Change] = ()
    parent: Parent | None = None

    @property
    def used_hermes(self) -> bool:
        """Releases that did not record the syntax of tool calls knew no other."""
        return self.fingerprints.get(TOOL_SYNTAX, "hermes") == "hermes"

    @classmethod
    def of(
        cls, command: str, settings: Settings, fingerprints: Mapping[str, str], trained_under: Sequence[str] = ()
    ) -> "RunRecord":
        return cls(command, dataclasses.asdict(settings), dict(fingerprints), trained_under)


class Cell(NamedTuple):
    """Names one episode of an evaluation."""

    task: str
    harness: str
    run: int


@dataclass(frozen=True, slots=True)
class Result:
    task: str
    harness: str
    run: Annotated[int, Field(validation_alias=AliasChoices("run", "rollout"))]
    status: str
    reward: FiniteFloat | None

    @property
    def cell(self) -> Cell:
        return Cell(self.task, self.harness, self.run)


@dataclass(frozen=True)
class Labels:
    """A judge's marks for one episode, from 1 to 5."""

    task: str
    harness: str
    run: int
    judge: str
    scores: dict[str, int | FiniteFloat]


@dataclass(frozen=True)
class Coverage:
    official: bool
    deviations: Sequence[str] = ()  # From the protocol of the suite's owners.


@dataclass(frozen=True)
class TaskNotes:
    suites: dict[str, Coverage] = field(default_factory=dict)
    categories: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    order: Sequence[str] = ()  # Of the tasks. Where it is missing, that of `categories` is the same.


@dataclass(frozen=True)
class Validation:
    step: int
    name: str  # The value of `checkpoint.best`.
    score: float
    protocol: str  # A digest of how it was measured. Scores compare only if name and protocol are equal.


@dataclass(frozen=True)
class Validations:
    best: Validation | None = None  # Under the latest name and protocol.
    scores: Sequence[Validation] = ()


class _Step(BaseModel):
    step: int


_MetricsRow = Annotated[dict[str, Any], AfterValidator(lambda row: row | {"step": _Step.model_validate(row).step})]

RUN_RECORD = Format[RunRecord]("run", RunRecord)
METRICS_ROW = Format[dict[str, Any]]("metrics", _MetricsRow)
VALIDATIONS = Format[Validations]("best", Validations)
RESULT = Format[Result]("result", Result)
RESULT_OF_EPISODE = Format[Result]("episode", Result)
LABELS = Format[Labels]("behaviours", Labels)
TASK_NOTES = Format[TaskNotes]("tasks", TaskNotes)
