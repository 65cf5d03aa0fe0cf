"""One evaluation protocol, which can be run in any pool and into any folder."""

import asyncio
import dataclasses
from pathlib import Path
from typing import Any

from hs_jax.acting.rollout.pool import Pool
from hs_jax.acting.sandbox.inventory import take_inventory
from hs_jax.acting.tasks.catalog import open_catalog
from hs_jax.acting.tasks.coverage import coverage
from hs_jax.acting.tasks.judge import judge_of
from hs_jax.analysis.summary import FORMAT_VERSION, Scores, summarise
from hs_jax.core.errors import UserError
from hs_jax.core.files.logs import write_json
from hs_jax.core.files.text import read_json
from hs_jax.core.settings import Settings
from hs_jax.core.terminal import warn
from hs_jax.jobs.evaluation.behaviours import label_behaviours
from hs_jax.jobs.evaluation.collect import collect
from hs_jax.jobs.setup.models import Model
from hs_jax.jobs.setup.preflight import prepare_arena
from hs_jax.workdir.results import read_results


class Evaluator:
    def __init__(self, settings: Settings, model: Model | None) -> None:
        self.arena = prepare_arena(settings, model, "eval.tasks", settings.eval.tasks, settings.harnesses.heldout)
        self.tasks = self.arena.tasks[: settings.eval.limit or None]
        self._settings = settings
        self._inventory = asyncio.run(take_inventory(settings.sandbox))
        self._catalog = open_catalog(settings.eval.tasks, settings.tasks)
        self.suites = coverage(self._catalog, self.tasks, settings)
        self._labeller = judge_of(settings.judge) if settings.eval.behaviours else None
        if self._labeller:
            asyncio.run(self._labeller.check())
        elif settings.eval.behaviours:
            raise UserError("eval.behaviours needs a judge. Set judge.url and judge.model.")

    def scores_in(self, folder: Path) -> Scores:
        return Scores(self.tasks, self.arena.harnesses, self._settings.eval.runs, read_results(folder))

    def run(self, pool: Pool, folder: Path, step: int = 0) -> dict[str, Any]:
        """Completes the evaluation in `folder`, and writes and returns its summary."""
        settings = self._settings
        self._record_sandbox(folder / "sandbox.json")
        self._record_tasks(folder / "tasks.json")
        cells = self.scores_in(folder).cells
        (folder / "summary.json").unlink(missing_ok=True)  # It marks an evaluation as finished.
        collect(
            cells, self.arena.environment, pool, folder, seed=settings.seed, retries=settings.eval.retries, step=step
        )
        scores = self.scores_in(folder)
        summary = summarise(scores, settings.eval.pass_score)
        summary |= {"suites": self._by_suite(scores), "skipped": self.arena.skipped}
        write_json(folder / "summary.json", summary)  # Labelling may take long.
        if self._labeller:
            summary["behaviours"] = label_behaviours(scores, folder, self._labeller, settings.judge)
            write_json(folder / "summary.json", summary)
        return read_json(folder / "summary.json")

    def _by_suite(self, scores: Scores) -> dict[str, Any]:
        suites = {}
        for name, covered in self.suites.items():
            tasks = [key for key in self.tasks if self._catalog.entries[key][0].name == name]
            own = summarise(dataclasses.replace(scores, tasks=tasks), self._settings.eval.pass_score) if tasks else {}
            figures = {key: own[key] for key in ("pass_at_1", "pass_at_k", "pass_hat_k", "failures") if own}
            suites[name] = covered | figures
        return suites

    def _record_tasks(self, path: Path) -> None:
        categories = {key: category for key in self.tasks if (category := self._catalog.categories[key])}
        record = {"suites": self.suites, "categories": categories, "skipped": self.arena.skipped}
        write_json(path, {"format_version": FORMAT_VERSION, **record})

    def _record_sandbox(self, path: Path) -> None:
        seen = read_json(path)["seen"] if path.exists() else []
        if self._inventory not in seen:
            if seen:
                warn(f"The sandbox's Python or tools have changed since this evaluation began. {path} lists both.")
            write_json(path, {"format_version": FORMAT_VERSION, "seen": [*seen, self._inventory]})
