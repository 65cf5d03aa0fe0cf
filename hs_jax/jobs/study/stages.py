"""Checks, runs or prints one stage of a study."""

import dataclasses
import gc
import shlex
from collections.abc import Callable, Container

from ml_collections import ConfigDict

from hs_jax.acting.rollout.pool import LocalPool
from hs_jax.core.config import DEFAULTS, changed, values_of
from hs_jax.core.plugins import call_plugin
from hs_jax.core.protocols import TextEngine
from hs_jax.core.settings import Settings
from hs_jax.core.terminal import say
from hs_jax.jobs.evaluation.evaluator import Evaluator
from hs_jax.jobs.evaluation.run import evaluate, plan_evaluation
from hs_jax.jobs.setup.models import locate_model, with_pinned_wording
from hs_jax.jobs.study.plan import Run, Stage
from hs_jax.jobs.study.progress import is_finished
from hs_jax.jobs.study.results import TEACHER
from hs_jax.jobs.training.prepare import plan_rl, plan_sft
from hs_jax.jobs.training.rules import check_rules
from hs_jax.jobs.training.run import sft, train
from hs_jax.workdir.layout import RunRecord
from hs_jax.workdir.writer import Workdir

_COMMANDS: dict[str, Callable[[ConfigDict, str], object]] = {"train": train, "sft": sft, "eval": evaluate}


def check_stage(stage: Stage, run: Run) -> None:
    """Before the stages that it builds on have run. A model that is yet to be trained is checked as its origin."""
    settings = stage.settings
    trainings = [one.training.workdir for one in (run, run.start) if one and one.training]
    if settings.model.path in trainings and not is_finished(settings.model.path):
        settings = changed(settings, {"model.path": run.origin.path, "model.step": run.origin.step})
    if stage.teacher:
        _teacher_of(stage)
        Evaluator(_in_the_students_wording(settings), None)
    elif stage.command == "eval":
        plan_evaluation(settings)
    elif run.demonstrations and not is_finished(run.demonstrations.workdir):
        check_rules(stage.command, settings)
    else:  # With the tasks that will score it, to be warned of any that it trains on.
        (plan_sft if stage.command == "sft" else plan_rl)(changed(settings, {"eval.tasks": run.settings.eval.tasks}))


def run_stage(stage: Stage) -> None:
    gc.collect()  # Cycles may still hold the last stage's weights.
    if stage.teacher:
        _record_teacher(stage)
    else:
        _COMMANDS[stage.command](ConfigDict(dataclasses.asdict(stage.settings)), stage.workdir)


def command_line(stage: Stage, given: Container[str]) -> str:
    """The same work without the study, as for a launch script. To that, a `given` key matters even at its default."""
    if stage.teacher:
        return f"# Only the study itself records {stage.teacher!a} into {stage.workdir!a}."
    values = values_of(stage.settings)
    flags = [f"--config.{key}={value}" for key, value in values.items() if value != DEFAULTS[key] or key in given]
    return shlex.join(["hs-jax", stage.command, "--config=base", f"--workdir={stage.workdir}", *flags])


def _teacher_of(stage: Stage) -> TextEngine:
    return call_plugin(stage.teacher, needs=["reply"])


def _in_the_students_wording(settings: Settings) -> Settings:
    return with_pinned_wording(settings, locate_model(settings.model))


def _record_teacher(stage: Stage) -> None:
    settings, workdir = _in_the_students_wording(stage.settings), Workdir(stage.workdir)
    evaluator = Evaluator(settings, None)
    record = RunRecord.of("eval", settings, evaluator.arena.fingerprints | {TEACHER: stage.teacher})
    with workdir.lock():
        workdir.check_same_run(record)
        workdir.write_record(record)
        say(f"Recording the teacher on {len(evaluator.tasks)} tasks.")
        evaluator.run(LocalPool(_teacher_of(stage)), workdir.path)
