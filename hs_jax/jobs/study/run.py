"""The way into a study."""

import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hs_jax.core.errors import EngineError, UserError
from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.logs import write_json, write_whole
from hs_jax.core.files.text import user_path
from hs_jax.core.terminal import say, warn
from hs_jax.jobs.study.figure import draw
from hs_jax.jobs.study.plan import Run, plan_runs, run_folder
from hs_jax.jobs.study.progress import check_protocol, check_result, check_workdirs, is_done, is_finished
from hs_jax.jobs.study.protocol import Study
from hs_jax.jobs.study.results import RESULT_FILE, result_from_elsewhere, runs_with_a_file, write_result
from hs_jax.jobs.study.stages import check_stage, run_stage
from hs_jax.jobs.study.summary import summarise_study
from hs_jax.jobs.study.syntax import in_the_studys_syntax
from hs_jax.jobs.study.table import study_markdown, study_table
from hs_jax.jobs.training.hosts.cluster import read_cluster
from hs_jax.workdir.reader import StoredRun


def with_merged_runs(name: str, study: Study, overrides: Mapping[str, Any], root: str) -> Study:
    """Checks every result file that stands for a run, chosen or not, and adds their seeds to the study."""
    seeds = list(study.seeds)
    for arm, seed in runs_with_a_file(root):
        if arm not in study.arms:
            warn(f"{run_folder(root, arm, seed)} is left out, since the study has no arm {arm}.")
        elif result := result_from_elsewhere(study, root, arm, seed):
            check_result(plan_runs(name, study, [arm], [seed], overrides, root)[0], result)
            seeds.append(seed)
    return study.model_copy(update={"seeds": seeds})


def run_study(study: Study, runs: Sequence[Run], root: str) -> bool:
    """Whether all of `runs` are finished. One that fails does not hold up the others."""
    if read_cluster():
        raise UserError("A study runs on one host. For several, launch the commands that --dry-run prints.")
    _check_protocols(study, runs, root)
    pending = [run for run in runs if not is_done(run, study, root)]
    start = pending[0].start if pending else None
    if start:
        _check(start)
    for run in {run.arm: run for run in pending}.values():
        _check(run)
    if start:
        _complete(start, study, root)
    for number, run in enumerate(pending, start=1):
        say(f"\nRun {number} of {len(pending)}: {run}.", style="bold")
        try:
            _complete(run, study, root)
            _write_results(study, [run], root)
        except (UserError, EngineError) as error:
            warn(f"{run} is left unfinished: {error}")
        except Exception:  # Such as too little memory, for this arm alone.
            warn(f"{run} is left unfinished:\n{traceback.format_exc()}")
    _present(study, runs, root)
    if unfinished := [str(run) for run in pending if not is_done(run, study, root)]:
        warn(f"Not finished: {'; '.join(unfinished)}. Run this again to go on.")
    return not unfinished


def redraw_study(study: Study, runs: Sequence[Run], root: str) -> None:
    """From what is there, which may be result files alone."""
    _check_protocols(study, runs, root)
    if not _present(study, runs, root):
        raise UserError(f"{root} has no scored run of this study, and no ARM/seed_N/{RESULT_FILE}.")
    if missing := [str(run) for run in runs if not is_done(run, study, root)]:
        warn(f"Not finished: {'; '.join(missing)}.")


def _check_protocols(study: Study, runs: Sequence[Run], root: str) -> None:
    if StoredRun.at(root):
        raise UserError(f"{root} is the workdir of a single run. Choose another --workdir.")
    if start := runs[0].start:
        check_workdirs(start)
    with_a_file = runs_with_a_file(root)
    for run in runs:
        check_protocol(run, study, root)
        if (run.arm, run.settings.seed) in with_a_file and not is_done(run, study, root):
            warn(
                f"{run.folder}/{RESULT_FILE} is not used, and will be replaced once the unfinished run beside it "
                "ends. To use the file, delete the folders beside it."
            )


def _check(run: Run) -> None:
    """So that a mistake in the last arm shows now, and not in days."""
    if stages := [stage for stage in run.stages if not is_finished(stage.workdir)]:
        say(f"Checking {run.arm or run}.")
    try:
        for stage in stages:
            check_stage(stage, run)
    except UserError as error:
        raise UserError(f"{f'Arm {run.arm}' if run.arm else 'The start'}: {error}") from error


def _complete(run: Run, study: Study, root: str) -> None:
    for stage in run.stages:
        if not is_finished(stage.workdir):
            run_stage(in_the_studys_syntax(stage, run, study, root))
        if stage is run.demonstrations and not is_finished(stage.workdir):
            raise UserError(f"Some episodes in {stage.workdir} failed, and SFT waits for them. Run this again.")


def _write_results(study: Study, runs: Sequence[Run], root: str) -> None:
    for run in runs:
        if is_done(run, study, root):
            write_result(study, root, run.arm, run.settings.seed)


def _present(study: Study, runs: Sequence[Run], root: str) -> bool:
    """Whether there was anything to show."""
    _write_results(study, runs, root)  # A run may have been finished without the study.
    seeds = sorted({*study.seeds, *(run.settings.seed for run in runs)})
    summary = summarise_study(study.model_copy(update={"seeds": seeds}), root)
    if not summary["arms"]:
        return False
    print(study_table(summary))
    folder = Path() if is_url(root) else user_path(root)
    write_json(folder / "study.json", summary)
    write_whole(folder / "study.md", [study_markdown(summary)])
    write_whole(folder / "study.svg", [draw(summary)])
    say(f"Wrote {folder / 'study.json'}, study.md and study.svg")
    return True
