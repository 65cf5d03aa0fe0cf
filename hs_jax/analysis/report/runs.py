"""Stored runs as a report shows them: each with a name, its metrics and the scores of its evaluations."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from hs_jax.analysis.breakdown import task_set_of
from hs_jax.analysis.report.harnesses import FAMILIAR, HELD_OUT, WHITE_BOX, added_levels, setting_of
from hs_jax.analysis.scores import Scores
from hs_jax.core.config import flatten
from hs_jax.core.redaction import without_url_secrets
from hs_jax.core.trajectory.atif.load import Imported, load_atif
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.store import EPISODE
from hs_jax.workdir import layout
from hs_jax.workdir.folder import Folder
from hs_jax.workdir.layout import Result, RunRecord
from hs_jax.workdir.reader import StoredRun, is_imported


class Evaluation(Scores):
    """The scores of one model, with what a report says beside them."""

    def __init__(
        self, name: str, step: int, folder: Folder, record: RunRecord, imported: Imported | None = None
    ) -> None:
        served = record.command == "serve"
        log, form = (layout.EPISODE_LOG, layout.RESULT_OF_EPISODE) if served else (layout.RESULTS, layout.RESULT)
        self.imported = imported
        self.notes = (None if imported else folder.record(layout.TASKS, layout.TASK_NOTES)) or layout.TaskNotes()
        results = map(_result, imported.episodes) if imported else folder.rows(log, form)
        super().__init__(results, tasks=self.notes.order or self.notes.categories)
        self.name, self.step, self.folder, self.trained_under = name, step, folder, record.trained_under
        self.added_levels = added_levels(record.fingerprints)
        self.is_finished = served or bool(imported) or folder.has(layout.SUMMARY)

    def episodes(self) -> Iterable[Episode]:
        return self.imported.episodes if self.imported else self.folder.rows(layout.EPISODE_LOG, EPISODE)

    def category_of(self, task: str) -> str:
        return self.notes.categories.get(task) or suite_of(task)

    @functools.cached_property
    def settings(self) -> dict[str, list[int]]:
        """The columns of `cells` in each setting: first the component space, then agents, then perturbations."""
        columns = positions(setting_of(name, self.trained_under) for name in self.harnesses)
        order = sorted(columns, key=lambda name: (name not in (FAMILIAR, HELD_OUT, WHITE_BOX), name[:1] == "+", name))
        return {name: columns[name] for name in order}


class Run:
    def __init__(self, name: str, stored: StoredRun) -> None:
        """ATIF trajectories count as one evaluation, of whose config only the model is known."""
        self.name, self.folder = name, stored.folder
        self.imported = imported = load_atif(str(stored)) if is_imported(str(stored)) else None
        self.record = _record_of(imported) if imported else stored.read_record()
        self.metrics = [] if imported else stored.read_metrics()
        self.warnings = [*imported.warnings, *_pooled(imported)] if imported else []
        self.config = without_url_secrets(flatten(self.record.config))
        self.model = self.config.get("endpoint.model" if self.config.get("endpoint.url") else "model.path", "")
        self.is_training = self.record.command in ("train", "sft")
        self.steps_done = self.metrics[-1]["step"] if self.metrics else 0
        # Of the workdir in `model`. 0 if it is not known.
        self.origin_step: int = self.record.parent.step if self.record.parent else self.config.get("model.step", 0)
        parts = [(name, self.config.get("model.step", 0), self.folder)]
        if self.is_training:
            folder = self.folder / layout.EVALUATIONS
            parts = [(f"{name}, step {step}", step, folder / part) for step, part in folder.steps().items()]
        evaluations = (Evaluation(*part, self.record, imported) for part in parts)
        self.evaluations = [one for one in evaluations if one.results]

    @property
    def ends(self) -> list[Evaluation]:
        """The first and the last evaluation, which a report looks into. The others are points on a curve."""
        return self.evaluations[:1] + self.evaluations[1:][-1:]

    @property
    def checkpoint(self) -> str:
        """The one that was evaluated, or that training began with."""
        return self.model + f", step {self.origin_step}" * bool(self.origin_step)

    @property
    def is_scored_at_its_end(self) -> bool:
        return any(one.step == self.config.get("train.steps") and one.is_finished for one in self.evaluations)

    def comes_from(self, other: "Run") -> bool:
        """`model.path` is stored as it was typed, and runs get moved, so the ends of the paths must do."""
        parts = tuple(part for part in PurePath(self.model).parts if part not in ("..", "~"))
        is_local = not self.config.get("endpoint.url") and self.model != "nano"
        is_it = bool(parts) and PurePath(str(other.folder.path)).parts[-len(parts) :] == parts
        return is_it and is_local and other.is_training and other is not self and other.model != self.model


def _result(episode: Episode) -> Result:
    return Result(episode.task, episode.harness, episode.rollout, str(episode.status), episode.reward)


def _record_of(imported: Imported) -> RunRecord:
    models = ", ".join(sorted({item.model for item in imported.items if item.model}))
    return RunRecord("eval", {"model": {"path": models or "an unnamed model"}})


def _pooled(imported: Imported) -> list[str]:
    steps = {episode.step for episode in imported.episodes}
    return [f"The scores pool {len(steps):,} training steps. Export one with --step."] * (len(steps) > 1)


def suite_of(task: str) -> str:
    return task_set_of(task) if "/" in task else "tasks"


def positions(keys: Iterable[str]) -> dict[str, list[int]]:
    found = defaultdict(list)
    for index, key in enumerate(keys):
        found[key].append(index)
    return dict(found)


def read_runs(locations: Sequence[str]) -> list[Run]:
    """Each is named by as much of the end of its path as tells it from the others."""
    stored = {str(run): run for run in (StoredRun(location, damaged={}) for location in locations)}
    paths, depth = [path.split("/") for path in stored], 1
    while len({tuple(parts[-depth:]) for parts in paths}) < len(paths):
        depth += 1
    runs = [Run("/".join(parts[-depth:]), run) for parts, run in zip(paths, stored.values(), strict=True)]
    # A base model takes the settings of the trained one, or their scores would stand in different columns.
    known = next((run.record.trained_under for run in runs if run.record.trained_under), ())
    for evaluation in (evaluation for run in runs for evaluation in run.evaluations):
        evaluation.trained_under = evaluation.trained_under or known
    return runs
