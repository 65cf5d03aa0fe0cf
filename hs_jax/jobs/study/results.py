"""All that a study's figures need of one run: a small record, which can stand in for the run's workdirs."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Annotated, Any

import numpy as np
from pydantic import Field, FiniteFloat

from hs_jax.analysis.report.harnesses import setting_of
from hs_jax.analysis.report.runs import Evaluation, positions, read_runs, suite_of
from hs_jax.analysis.statistics import mean_of_known, mean_score
from hs_jax.core.config import DEFAULTS, flatten
from hs_jax.core.effects import Effect
from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.formats import Format
from hs_jax.core.files.logs import write_json
from hs_jax.core.files.text import read_json, user_path
from hs_jax.core.redaction import without_url_secrets
from hs_jax.core.settings import ModelSettings, keys_free_on_resume, keys_with
from hs_jax.jobs.setup.models import locate_model
from hs_jax.jobs.study.plan import (
    DEMONSTRATIONS,
    EVALUATION,
    HELD_OUT,
    START,
    TRAINING,
    evaluation_folders,
    run_folder,
    start_folder,
)
from hs_jax.jobs.study.protocol import Study
from hs_jax.workdir.layout import RESULT, RESULTS, TOOL_SYNTAX, RunRecord
from hs_jax.workdir.reader import StoredRun

RESULT_FILE = "result.json"
TEACHER = "teacher"  # Among the fingerprints of demonstrations.

Means = Annotated[dict[str, FiniteFloat], Field(min_length=1)]


@dataclass(frozen=True)
class Scored:
    """One evaluation. As in the paper's Table 1, a cell is a suite in a harness setting, and all count the same."""

    cells: Means
    tasks: Means
    harnesses: Means

    @property
    def score(self) -> float:
        return fmean(self.cells.values())


@dataclass(frozen=True)
class Spent:
    episodes: int = 0
    updates: int = 0
    tokens: FiniteFloat = 0.0
    seconds: FiniteFloat = 0.0


@dataclass(frozen=True)
class RunResult:
    arm: str
    seed: int
    evaluations: dict[str, Scored]
    spent: Spent
    rewards: Sequence[FiniteFloat | None] = ()  # The mean of each step.
    notes: Sequence[str] = ()
    start: str = ""  # The fingerprint of the study's start, as this run found it.
    dtypes: Sequence[str] = ()
    protocol: dict[str, dict[str, Any]] = field(default_factory=dict)  # Of each stage.

    def __post_init__(self) -> None:
        if HELD_OUT not in self.evaluations:
            raise ValueError(f"it has no evaluation {HELD_OUT!r}")
        for part, values in self.protocol.items():
            if "command" not in values:
                raise ValueError(f"its protocol of {part} has no command")
            if (name := part.removeprefix(f"{EVALUATION}_")) != part and name not in self.evaluations:
                raise ValueError(f"it has no evaluation {name!r}")


_FORMAT = Format[RunResult]("study run", RunResult)


def find_result(study: Study, root: str, arm: str, seed: int) -> RunResult | None:
    return result_from_elsewhere(study, root, arm, seed) or _from_workdirs(study, root, arm, seed)


def result_from_elsewhere(study: Study, root: str, arm: str, seed: int) -> RunResult | None:
    """A result file stands for a run that has no workdir here, or whose start is gone."""
    folder = run_folder(root, arm, seed)
    if is_url(folder) or not (path := user_path(folder) / RESULT_FILE).exists():
        return None
    if _first_record(folder) and not has_lost_its_start(study, root, folder):
        return None
    result = _FORMAT.parse(read_json(path), str(path))
    if (result.arm, result.seed) != (arm, seed):
        raise UserError(f"{path} is of another run. Move it to {run_folder(root, result.arm, result.seed)}.")
    return result


def runs_with_a_file(root: str) -> list[tuple[str, int]]:
    """The arm and seed of each."""
    files = [] if is_url(root) else user_path(root).glob(f"*/seed_*/{RESULT_FILE}")
    named = ((file.parts[-3], file.parts[-2].removeprefix("seed_")) for file in files)
    return sorted((arm, int(seed)) for arm, seed in named if seed.isdecimal())


def has_lost_its_start(study: Study, root: str, folder: str) -> bool:
    """Whether the run has begun with other weights than the study's start has now."""
    if not (study.start and (first := _first_record(folder))):
        return False
    start = StoredRun.at(path := f"{start_folder(root)}/{TRAINING}")
    now = locate_model(ModelSettings(path)).fingerprint() if start and start.kept_steps() else ""
    return first.fingerprints.get("model.path", now) != now


def write_result(study: Study, root: str, arm: str, seed: int) -> None:
    """A bucket gets none, since every machine can read the workdirs there."""
    is_here = not (is_url(root) or result_from_elsewhere(study, root, arm, seed))
    if is_here and (result := _from_workdirs(study, root, arm, seed)):
        write_json(user_path(run_folder(root, arm, seed)) / RESULT_FILE, _FORMAT.dump(result))


def fixed_keys(command: str) -> set[str]:
    """Of those that a resume may change. An evaluation answers for how a model is scored, a training for the others."""
    fixed, training = set(keys_with(Effect.FIXED_IN_STUDY)), keys_with(Effect.TRAINING)
    return fixed.difference(training) if command == "eval" else fixed.intersection(training)


def protocol_of(command: str, config: Mapping[str, Any], teacher: str) -> dict[str, Any]:
    """What decides a stage's outcome, as others may see it."""
    free = keys_free_on_resume(command) - fixed_keys(command)
    values = {key: value for key, value in (DEFAULTS | flatten(config)).items() if key not in free}
    return {"command": command, TEACHER: teacher, **without_url_secrets(values)}


def protocols_so_far(study: Study, root: str) -> Iterator[dict[str, Any]]:
    """Of the stages that have made progress, here or elsewhere."""
    for arm, seed in itertools.product(study.arms, study.seeds):
        folder, result = run_folder(root, arm, seed), result_from_elsewhere(study, root, arm, seed)
        begun = (
            part for part in (DEMONSTRATIONS, TRAINING, EVALUATION) if StoredRun(f"{folder}/{part}").has_progress()
        )
        yield from (result.protocol if result else _protocols(_records_in(folder, begun), bool(study.start))).values()


def _first_record(folder: str) -> RunRecord | None:
    """Of the stage that loads the model which the run begins with."""
    return next(iter(_records_in(folder, (TRAINING, DEMONSTRATIONS, EVALUATION)).values()), None)


def _records_in(folder: str, parts: Iterable[str]) -> dict[str, RunRecord]:
    return {part: workdir.read_record() for part in parts if (workdir := StoredRun.at(f"{folder}/{part}"))}


def _from_workdirs(study: Study, root: str, arm: str, seed: int) -> RunResult | None:
    folder, parts = run_folder(root, arm, seed), evaluation_folders(study)
    evaluations = {name: found for name, part in parts.items() if (found := _evaluation_in(f"{folder}/{part}"))}
    if HELD_OUT not in evaluations:
        return None
    records = _records_in(folder, (DEMONSTRATIONS, TRAINING, *map(parts.__getitem__, evaluations)))
    protocol, start = _protocols(records, has_start=bool(study.start)), ""
    if study.start:
        start = records.get(TRAINING, records[EVALUATION]).fingerprints.get("model.path", "")
        if not has_lost_its_start(study, root, folder):
            of_start = _protocols(_records_in(start_folder(root), (DEMONSTRATIONS, TRAINING)), has_start=False)
            protocol |= {f"{START}/{part}": values for part, values in of_start.items()}
    metrics = StoredRun(f"{folder}/{TRAINING}", damaged={}).read_metrics() if TRAINING in records else []
    return RunResult(
        arm,
        seed,
        {name: _scored(evaluation) for name, evaluation in evaluations.items()},
        _spent(metrics, records[TRAINING].config["train"], folder) if metrics else Spent(),
        [row.get("reward_mean") for row in metrics],
        _notes(arm, seed, evaluations),
        start,
        sorted({record.dtype for record in records.values()} - {"auto"}),
        protocol,
    )


def _protocols(records: Mapping[str, RunRecord], has_start: bool) -> dict[str, dict[str, Any]]:
    """Without the paths by which one stage names another, which differ from machine to machine."""
    protocols = {}
    for part, record in records.items():
        links = {"sft.data"} if DEMONSTRATIONS in records else set()
        if has_start or (TRAINING in records and part.startswith(EVALUATION)):
            links |= {"model.path", "model.step"}
        whole = protocol_of(record.command, record.config, record.fingerprints.get(TEACHER, ""))
        if whole[TOOL_SYNTAX] == "auto" and record.used_hermes:  # As in earlier releases. It compares with `hermes`.
            del whole[TOOL_SYNTAX]
        protocols[part] = {key: value for key, value in whole.items() if key not in links}
    return protocols


def _evaluation_in(workdir: str) -> Evaluation | None:
    found = read_runs([workdir])[0].evaluations if StoredRun.at(workdir) else []
    return next((evaluation for evaluation in found if evaluation.is_finished and evaluation.scored), None)


def _scored(evaluation: Evaluation) -> Scored:
    grid, settings = evaluation.cells, positions(setting_of(name, ()) for name in evaluation.harnesses)
    cells = {
        f"{suite}, {setting}": score.value
        for suite, rows in positions(map(suite_of, evaluation.tasks)).items()
        for setting, columns in settings.items()
        if (score := mean_score(grid[rows][:, columns]))
    }
    by_task = mean_of_known(np.array([mean_of_known(grid[:, columns], 1) for columns in settings.values()]), 0)
    tasks = dict(zip(evaluation.tasks, by_task.tolist(), strict=True))
    return Scored(cells, tasks, dict(zip(evaluation.harnesses, mean_of_known(grid, 0).tolist(), strict=True)))


def _spent(metrics: Sequence[Mapping[str, Any]], train: Mapping[str, Any], folder: str) -> Spent:
    updated = [row for row in metrics if row["gradient_norm"] is not None and not row["update_skipped"]]
    recorded = StoredRun(f"{folder}/{DEMONSTRATIONS}", damaged={}).folder.rows(RESULTS, RESULT)
    return Spent(
        episodes=sum(row.get("episodes", 0) for row in metrics) + len({result.cell for result in recorded}),
        updates=len(updated) * train["minibatches"] * train["epochs"],
        tokens=sum(row["tokens_trained"] for row in metrics),
        seconds=sum(sum(row["seconds"].values()) for row in metrics),
    )


def _notes(arm: str, seed: int, evaluations: Mapping[str, Evaluation]) -> list[str]:
    """What keeps the scores from meaning what they seem to."""
    notes, harnesses = [], evaluations[HELD_OUT].harnesses
    if seen := set(harnesses) & set(evaluations[HELD_OUT].trained_under):
        notes.append(f"{arm} trained under {len(seen)} of the {len(harnesses)} harnesses that score it.")
    if failed := sum(one.failures.total() for one in evaluations.values()):
        notes.append(f"{arm}, seed {seed}: {failed} episode(s) have no score.")
    for one in evaluations.values():
        if one.notes.skipped:
            notes.append(f"{len(one.notes.skipped)} task(s) were skipped.")
        notes += [
            f"{name} did not follow its official protocol." for name, s in one.notes.suites.items() if s.deviations
        ]
    return list(dict.fromkeys(notes))
