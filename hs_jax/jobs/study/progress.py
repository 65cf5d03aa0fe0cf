"""How far a study's runs are, and whether they still follow its protocol."""

import dataclasses
from collections.abc import Iterable

from hs_jax.core.config import DEFAULTS
from hs_jax.core.errors import UserError
from hs_jax.core.settings import Settings
from hs_jax.jobs.setup.models import locate_model, with_pinned_wording
from hs_jax.jobs.study.plan import EVALUATION, START, Run, Stage
from hs_jax.jobs.study.protocol import Study
from hs_jax.jobs.study.results import (
    RESULT_FILE,
    TEACHER,
    RunResult,
    fixed_keys,
    has_lost_its_start,
    protocol_of,
    result_from_elsewhere,
)
from hs_jax.workdir.layout import RESULT, RESULTS, SUMMARY, TOOL_SYNTAX, RunRecord
from hs_jax.workdir.reader import StoredRun
from hs_jax.workdir.results import is_worth_retrying


def is_finished(path: str) -> bool:
    if not (workdir := StoredRun.at(path)):
        return False
    if (record := workdir.read_record()).command != "eval":
        return record.config["train"]["steps"] in workdir.kept_steps()
    return workdir.folder.has(SUMMARY) and not any(map(is_worth_retrying, workdir.folder.rows(RESULTS, RESULT)))


def is_done(run: Run, study: Study, root: str) -> bool:
    """Here, or elsewhere."""
    elsewhere = result_from_elsewhere(study, root, run.arm, run.settings.seed)
    return bool(elsewhere) or all(is_finished(stage.workdir) for stage in run.stages)


def check_protocol(run: Run, study: Study, root: str) -> None:
    if result := result_from_elsewhere(study, root, run.arm, run.settings.seed):
        check_result(run, result)
    elif has_lost_its_start(study, root, run.folder):
        raise UserError(
            f"{run.folder} did not begin with the start that {root} has now. Restore that, or delete the run."
        )
    else:
        check_workdirs(run)


def check_workdirs(run: Run) -> None:
    for stage in run.stages:
        if workdir := StoredRun.at(stage.workdir):
            now = RunRecord.of(stage.command, _as_run(stage, run), {})
            changes, derived = workdir.changes_to(now, also=fixed_keys(stage.command)), _derived_keys(stage, run)
            if (
                workdir.has_progress()
                and (then := workdir.read_record().fingerprints.get(TEACHER, "")) != stage.teacher
            ):
                changes[TEACHER] = f"  {TEACHER} was {then!r} and is now {stage.teacher!r}"
            _refuse(stage.workdir, run, (line for key, line in changes.items() if key not in derived))
    for stage in run.evaluations:
        if _scores_other_weights(stage, run):
            raise UserError(f"{stage.workdir} does not score the end of this run's training. Delete it.")
    has_trained = run.training and StoredRun(run.training.workdir).has_progress()
    if run.demonstrations and has_trained and not is_finished(run.demonstrations.workdir):
        raise UserError(f"{run.folder} has learned from demonstrations that are gone. Restore them, or delete it.")


def check_result(run: Run, result: RunResult) -> None:
    where, owners = f"{run.folder}/{RESULT_FILE}", {"": run, f"{START}/": run.start}
    planned = {
        prefix + stage.workdir.rpartition("/")[2]: (stage, owner)
        for prefix, owner in owners.items()
        if owner
        for stage in owner.stages
    }
    _refuse(where, run, (f"  it has no {part}" for part in planned if part not in result.protocol))
    others = (part for part in result.protocol if part not in planned and not part.startswith(EVALUATION))
    _refuse(where, run, (f"  it has {part}, which this run has not" for part in others))
    for part, (stage, owner) in planned.items():
        # A key that the stored run did not know yet stood at its default.
        then, derived = DEFAULTS | result.protocol[part], _derived_keys(stage, owner)
        now = protocol_of(stage.command, dataclasses.asdict(_as_run(stage, owner)), stage.teacher)
        changed = [key for key in now if then.get(key) != now[key] and key not in derived]
        _refuse(where, run, (f"  {key} was {then.get(key)!r} and is now {now[key]!r}, in {part}" for key in changed))


def _refuse(where: str, run: Run, changes: Iterable[str]) -> None:
    if lines := list(changes):
        advice = f"Restore these, or delete {run.folder}, or choose another --workdir."
        raise UserError("\n".join([f"{where} follows another protocol:", *lines, advice]))


def _as_run(stage: Stage, run: Run) -> Settings:
    settings = stage.settings
    if settings.harnesses.wording or settings.endpoint.url:
        return settings
    return with_pinned_wording(settings, locate_model(run.origin))


def _derived_keys(stage: Stage, run: Run) -> set[str]:
    """What a stage fills in by itself, and what only names an earlier stage."""
    derived = {
        "train.steps": stage.command == "sft" and stage.settings.sft.epochs,
        "model.step": stage.command == "eval" and not stage.settings.model.step,
        "model.path": run.start or (run.training and stage in run.evaluations),
        "sft.data": run.demonstrations,
        TOOL_SYNTAX: stage.settings.model.tool_syntax == "auto",
    }
    return {key for key, is_derived in derived.items() if is_derived}


def _scores_other_weights(evaluation: Stage, run: Run) -> bool:
    if not (run.training and (scored := StoredRun.at(evaluation.workdir))):
        return False
    if not is_finished(run.training.workdir):
        return True
    trained = locate_model(evaluation.settings.model)
    return scored.read_record().fingerprints.get("model.path") != trained.fingerprint()
