"""How far a study's workdirs are, and whether they still follow its protocol."""

from hs_jax.errors import UserError
from hs_jax.evaluation.results import is_worth_retrying, read_results
from hs_jax.experiment.models import locate_model, with_pinned_wording
from hs_jax.experiment.workdir import Workdir
from hs_jax.study.protocol import Run

# A single run may change these when it resumes. In a study, its seeds and arms would no longer compare.
_TRAINING = ("train.steps", "sft.epochs", "sft.data", "tasks.train")
_EVALUATION = ("harnesses.heldout", "eval.tasks", "eval.limit", "eval.runs", "judge.model")


def is_finished(path: str) -> bool:
    if not (workdir := Workdir.holding_a_run(path)):
        return False
    if (record := workdir.read_record())["command"] != "eval":
        return record["config"]["train"]["steps"] in workdir.kept_steps()
    return (workdir.path / "summary.json").exists() and not any(
        map(is_worth_retrying, read_results(workdir.path).values())
    )


def check_protocol(run: Run) -> None:
    for stage in run.stages:
        if not (workdir := Workdir.holding_a_run(stage.workdir)):
            continue
        scores, settings = stage.command == "eval", stage.settings
        if not settings.endpoint.url:
            settings = with_pinned_wording(settings, locate_model(run.settings.model))
        changes = workdir.changes_to(stage.command, settings, also=_EVALUATION if scores else _TRAINING)
        # What a run fills in by itself, and what only names the training that was checked first.
        derived = {
            "train.steps": stage.command == "sft" and settings.sft.epochs,
            "model.step": scores and not settings.model.step,
            "model.path": scores and run.training,
        }
        if lines := [line for key, line in changes.items() if not derived.get(key)]:
            advice = "Restore these, or delete that run, or choose another --workdir."
            raise UserError("\n".join([f"{workdir} follows another protocol:", *lines, advice]))
