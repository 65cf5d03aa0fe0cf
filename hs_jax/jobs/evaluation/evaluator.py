"""One evaluation protocol, which can be run in any pool and into any folder."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hs_jax.acting.rollout.pool import Pool
from hs_jax.acting.sandbox.inventory import take_inventory
from hs_jax.acting.tasks.catalog import open_catalog
from hs_jax.acting.tasks.coverage import coverage
from hs_jax.acting.tasks.judge import judge_of
from hs_jax.analysis.breakdown import SubScores
from hs_jax.analysis.outlines import read_outlines
from hs_jax.analysis.scores import Scores
from hs_jax.analysis.statistics import as_json, mean_score
from hs_jax.analysis.summary import figures_of, summarise
from hs_jax.core.errors import UserError
from hs_jax.core.files.formats import check_version, stamped
from hs_jax.core.files.logs import write_json
from hs_jax.core.files.text import read_json
from hs_jax.core.settings import Settings
from hs_jax.core.terminal import warn
from hs_jax.core.trajectory.episode import Episode
from hs_jax.jobs.evaluation.behaviours import label_behaviours
from hs_jax.jobs.evaluation.collect import collect
from hs_jax.jobs.setup.models import Model
from hs_jax.jobs.setup.preflight import prepare_arena
from hs_jax.workdir import layout
from hs_jax.workdir.folder import Folder
from hs_jax.workdir.layout import Cell, Result
from hs_jax.workdir.results import is_worth_retrying, read_results

_SUITE_FIGURES = ("pass_at_1", "pass_at_k", "pass_hat_k", "failures")


class Evaluator:
    def __init__(self, settings: Settings, model: Model | None) -> None:
        self.arena = prepare_arena(settings, model, "eval.tasks", settings.eval.tasks, settings.harnesses.heldout)
        self.tasks = self.arena.tasks[: settings.eval.limit or None]
        # A whole run comes before the next, and rollouts that share a prompt's start stay close.
        runs, harnesses = range(settings.eval.runs), self.arena.harnesses
        self._cells = [Cell(task, name, run) for run in runs for task in self.tasks for name in harnesses]
        self._settings = settings
        self._inventory = asyncio.run(take_inventory(settings.sandbox)) if self.arena.has_sandbox else None
        self._catalog = open_catalog(settings.eval.tasks, settings.tasks)
        self.suites = coverage(self._catalog, self.tasks, settings)
        self._labeller = judge_of(settings.judge) if settings.eval.behaviours else None
        if self._labeller:
            asyncio.run(self._labeller.check())
        elif settings.eval.behaviours:
            raise UserError("eval.behaviours needs a judge. Set judge.url and judge.model.")

    def results_in(self, folder: Path) -> list[Result]:
        """Without those of an earlier, larger protocol."""
        stored = read_results(folder)
        return [stored[cell] for cell in self._cells if cell in stored]

    def lacks_episodes(self, folder: Path) -> bool:
        """As after a stop, a failure or a change of the protocol."""
        results = self.results_in(folder)
        return len(results) < len(self._cells) or any(map(is_worth_retrying, results))

    def summarise(self, results: Sequence[Result]) -> dict[str, Any]:
        protocol = self._settings.eval
        return summarise(results, self.tasks, self.arena.harnesses, protocol.runs, protocol.pass_score)

    def change(self, before: Sequence[Result], after: Sequence[Result]) -> dict[str, Any]:
        """In the mean score."""
        return as_json(mean_score(Scores(after, self.tasks, self.arena.harnesses).less(Scores(before))))

    def run(self, pool: Pool, folder: Path, step: int = 0, about: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Completes the evaluation in `folder`, and writes and returns its summary, which begins with `about`."""
        settings, path, environment = self._settings, folder / layout.SUMMARY, self.arena.environment
        if self._inventory is not None:
            self._record_sandbox(folder / layout.SANDBOX)
        self._record_tasks(folder / layout.TASKS)
        path.unlink(missing_ok=True)
        collect(self._cells, environment, pool, folder, seed=settings.seed, retries=settings.eval.retries, step=step)
        results = self.results_in(folder)
        episodes = self._outlines_in(folder)
        summary = stamped("summary", {**(about or {}), **self.summarise(results), **_sub_scores(episodes)})
        summary |= {"suites": self._by_suite(results, episodes), "skipped": self.arena.skipped}
        write_json(path, summary)  # Labelling may take long.
        if self._labeller:
            summary["behaviours"] = label_behaviours(results, folder, self._labeller, settings.judge)
            write_json(path, summary)
        return read_json(path)

    def _outlines_in(self, folder: Path) -> list[Episode]:
        cells, stored = set(self._cells), (one.episode for one in read_outlines(Folder(folder), layout.EPISODE_LOG))
        return [one for one in stored if Cell(one.task, one.harness, one.rollout) in cells]

    def _by_suite(self, results: Sequence[Result], episodes: Sequence[Episode]) -> dict[str, Any]:
        suites, protocol = {}, self._settings.eval
        for name, covered in self.suites.items():
            own = [result for result in results if self._catalog.entries[result.task][0].name == name]
            figures = figures_of(Scores(own, self.tasks, self.arena.harnesses), protocol.runs, protocol.pass_score)
            suites[name] = covered | {key: figures[key] for key in _SUITE_FIGURES if own}
            suites[name] |= _sub_scores([one for one in episodes if self._catalog.entries[one.task][0].name == name])
        return suites

    def _record_tasks(self, path: Path) -> None:
        categories = {key: category for key in self.tasks if (category := self._catalog.categories[key])}
        record = {"suites": self.suites, "categories": categories, "skipped": self.arena.skipped, "order": self.tasks}
        write_json(path, stamped("tasks", record))

    def _record_sandbox(self, path: Path) -> None:
        record = read_json(path) if path.exists() else stamped("sandbox", {"seen": []})
        check_version("sandbox", record, str(path))
        if self._inventory not in (seen := record["seen"]):
            if seen:
                warn(f"The sandbox's Python or tools have changed since this evaluation began. {path} lists both.")
            write_json(path, stamped("sandbox", {"seen": [*seen, self._inventory]}))


def _sub_scores(episodes: Sequence[Episode]) -> dict[str, Any]:
    found = SubScores.of(episodes)
    return {"scores": found.means, "score_episodes": found.episodes} if found.means else {}
