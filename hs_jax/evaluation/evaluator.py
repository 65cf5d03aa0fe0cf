"""One evaluation protocol, which can be run in any pool and into any folder."""

import asyncio
import json
from pathlib import Path
from typing import Any

from hs_jax.evaluation.collect import collect
from hs_jax.evaluation.results import read_results
from hs_jax.evaluation.summary import FORMAT_VERSION, Scores, summarise
from hs_jax.experiment.models import Model
from hs_jax.experiment.preflight import prepare_arena
from hs_jax.experiment.terminal import warn
from hs_jax.rollout.pool import Pool
from hs_jax.sandbox.inventory import take_inventory
from hs_jax.settings import Settings
from hs_jax.textfiles import read_json
from hs_jax.trajectory.store import write_whole


class Evaluator:
    def __init__(self, settings: Settings, model: Model | None) -> None:
        self.arena = prepare_arena(settings, model, "eval.tasks", settings.eval.tasks, settings.harnesses.heldout)
        self.tasks = self.arena.tasks[: settings.eval.limit or None]
        self._settings = settings
        self._inventory = asyncio.run(take_inventory(settings.sandbox))

    def scores_in(self, folder: Path) -> Scores:
        return Scores(self.tasks, self.arena.harnesses, self._settings.eval.runs, read_results(folder))

    def run(self, pool: Pool, folder: Path, step: int = 0) -> dict[str, Any]:
        """Completes the evaluation in `folder`, and writes and returns its summary."""
        settings = self._settings
        self._record_sandbox(folder / "sandbox.json")
        cells = self.scores_in(folder).cells
        collect(
            cells, self.arena.environment, pool, folder, seed=settings.seed, retries=settings.eval.retries, step=step
        )
        text = json.dumps(summarise(self.scores_in(folder), settings.eval.pass_score), indent=2)
        write_whole(folder / "summary.json", [text, "\n"])
        return json.loads(text)

    def _record_sandbox(self, path: Path) -> None:
        seen = read_json(path)["seen"] if path.exists() else []
        if self._inventory not in seen:
            if seen:
                warn(f"The sandbox's Python or tools have changed since this evaluation began. {path} lists both.")
            write_whole(
                path, [json.dumps({"format_version": FORMAT_VERSION, "seen": [*seen, self._inventory]}, indent=2)]
            )
