"""The way into a study."""

import dataclasses
import gc
import shlex
import traceback
from collections.abc import Callable, Container, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from hs_jax.core.config import DEFAULTS, values_of
from hs_jax.core.errors import EngineError, UserError
from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.logs import write_json, write_whole
from hs_jax.core.files.text import user_path
from hs_jax.core.terminal import say, warn
from hs_jax.jobs.evaluation.run import evaluate, plan_evaluation
from hs_jax.jobs.study.figure import draw
from hs_jax.jobs.study.progress import check_protocol, is_finished
from hs_jax.jobs.study.protocol import Run, Stage, Study
from hs_jax.jobs.study.summary import summarise_study
from hs_jax.jobs.study.table import study_table
from hs_jax.jobs.training.hosts.cluster import read_cluster
from hs_jax.jobs.training.prepare import plan_rl, plan_sft
from hs_jax.jobs.training.run import sft, train
from hs_jax.workdir.reader import StoredRun

_COMMANDS: dict[str, Callable[[ConfigDict, str], object]] = {"train": train, "sft": sft, "eval": evaluate}


def run_study(study: Study, runs: Sequence[Run], root: str) -> bool:
    """Whether all of `runs` are finished. One that fails does not hold up the others."""
    if read_cluster():
        raise UserError("A study runs on one host. For several, launch the commands that --dry-run prints.")
    if StoredRun.at(root):
        raise UserError(f"{root} is the workdir of a single run. Choose another --workdir.")
    for run in runs:
        check_protocol(run)
    pending = [run for run in runs if not _is_finished(run)]
    for run in {run.arm: run for run in pending}.values():
        _check(run)
    for number, run in enumerate(pending, start=1):
        say(f"\nRun {number} of {len(pending)}: {run}.", style="bold")
        try:
            _complete(run)
        except (UserError, EngineError) as error:
            warn(f"{run} is left unfinished: {error}")
        except Exception:  # Such as too little memory, for this arm alone.
            warn(f"{run} is left unfinished:\n{traceback.format_exc()}")
    seeds = sorted({*study.seeds, *(run.settings.seed for run in runs)})
    _present(study.model_copy(update={"seeds": seeds}), root)
    if unfinished := [str(run) for run in pending if not _is_finished(run)]:
        warn(f"Not finished: {'; '.join(unfinished)}. Run this again to go on.")
    return not unfinished


def command_line(stage: Stage, given: Container[str]) -> str:
    """The same work without the study, as for a launch script. To that, a `given` key matters even at its default."""
    values = values_of(stage.settings)
    flags = [f"--config.{key}={value}" for key, value in values.items() if value != DEFAULTS[key] or key in given]
    return shlex.join(["hs-jax", stage.command, "--config=base", f"--workdir={stage.workdir}", *flags])


def _is_finished(run: Run) -> bool:
    return all(is_finished(stage.workdir) for stage in run.stages)


def _check(run: Run) -> None:
    """So that a mistake in the last arm shows now, and not in days."""
    say(f"Checking {run.arm}.")
    try:
        if not run.training or is_finished(run.training.workdir):
            plan_evaluation(run.evaluation.settings)
        else:
            (plan_sft if run.training.command == "sft" else plan_rl)(run.settings)
    except UserError as error:
        raise UserError(f"Arm {run.arm}: {error}") from error


def _complete(run: Run) -> None:
    for stage in run.stages:
        if not is_finished(stage.workdir):
            gc.collect()  # Cycles may still hold the last stage's weights.
            _COMMANDS[stage.command](ConfigDict(dataclasses.asdict(stage.settings)), stage.workdir)


def _present(study: Study, root: str) -> None:
    summary = summarise_study(study, root)
    if not summary["arms"]:
        return
    print(study_table(summary))
    folder = Path() if is_url(root) else user_path(root)
    write_json(folder / "study.json", summary)
    write_whole(folder / "study.svg", [draw(summary)])
    say(f"Wrote {folder / 'study.json'} and {folder / 'study.svg'}")
