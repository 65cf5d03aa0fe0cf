"""The way into an evaluation."""

import os
from typing import Any

from ml_collections import ConfigDict

from hs_jax.analysis.report.write import leave_report
from hs_jax.core.config import settings_of
from hs_jax.core.settings import Settings
from hs_jax.core.terminal import say
from hs_jax.jobs.evaluation.evaluator import Evaluator
from hs_jax.jobs.evaluation.tables import checkpoint_name
from hs_jax.jobs.setup.inputs import forget_inputs
from hs_jax.jobs.setup.models import Model, with_pinned_wording
from hs_jax.jobs.setup.policy import locate_policy, open_engine
from hs_jax.jobs.setup.pools import open_pool
from hs_jax.jobs.setup.precision import with_chosen_dtype
from hs_jax.jobs.setup.stopping import telling_what_is_saved
from hs_jax.workdir.layout import RunRecord
from hs_jax.workdir.writer import Workdir


def plan_evaluation(settings: Settings, workdir: Workdir | None = None) -> tuple[Settings, Model | None, Evaluator]:
    """Finds a mistake before JAX or any weights load."""
    settings, model = locate_policy(settings, workdir)
    settings = with_pinned_wording(settings, model) if model else settings
    return settings, model, Evaluator(settings, model)


def evaluate(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Evaluates `endpoint.url`, or else `model.path`, or resumes doing so. Returns what `summary.json` holds."""
    forget_inputs()
    folder = Workdir(workdir)
    settings, model, evaluator = plan_evaluation(settings_of(config), folder)
    fingerprints = evaluator.arena.fingerprints | (model.fingerprints(settings.model) if model else {})
    run = RunRecord.of("eval", settings, fingerprints, model.trained_under if model else ())
    with folder.lock():
        folder.check_same_run(run)
        settings = with_chosen_dtype(settings, model, folder)
        with (
            telling_what_is_saved(lambda: _what_is_saved(evaluator, folder)),
            open_engine(settings, model, folder) as engine,
            open_pool(settings, engine, folder) as pool,
        ):
            folder.write_record(run, settings.model.dtype)
            about = {
                "model": model.path if model else settings.endpoint.model,
                "step": model.step if model and model.workdir else None,
            }
            say(f"Evaluating {checkpoint_name(about)} on {len(evaluator.tasks)} tasks.")
            summary = evaluator.run(pool, folder.path, model.step if model else 0, about)
        leave_report(folder)
    return summary


def _what_is_saved(evaluator: Evaluator, folder: Workdir) -> str:
    scored = sum(result.reward is not None for result in evaluator.results_in(folder.path))
    return f"Scored episodes saved in {folder}: {scored}. The same command runs the rest."
