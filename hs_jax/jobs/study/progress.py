"""How far a study's workdirs are, and whether they still follow its protocol."""

from hs_jax.core.effects import Effect
from hs_jax.core.errors import UserError
from hs_jax.core.settings import keys_with
from hs_jax.jobs.setup.models import locate_model, with_pinned_wording
from hs_jax.jobs.study.protocol import Run, Study, workdirs_of
from hs_jax.workdir.layout import RESULT, RESULTS, SUMMARY, RunRecord
from hs_jax.workdir.reader import StoredRun
from hs_jax.workdir.results import is_worth_retrying


def is_finished(path: str) -> bool:
    if not (workdir := StoredRun.at(path)):
        return False
    if (record := workdir.read_record()).command != "eval":
        return record.config["train"]["steps"] in workdir.kept_steps()
    return workdir.folder.has(SUMMARY) and not any(map(is_worth_retrying, workdir.folder.rows(RESULTS, RESULT)))


def check_protocol(run: Run) -> None:
    folder = run.evaluation.workdir.rpartition("/")[0]
    for stage in run.stages:
        if not (workdir := StoredRun.at(stage.workdir)):
            continue
        scores, settings = stage.command == "eval", stage.settings
        if not settings.endpoint.url:
            settings = with_pinned_wording(settings, locate_model(run.settings.model))
        changes = workdir.changes_to(RunRecord.of(stage.command, settings, {}), also=_fixed_keys(stage.command))
        # What a run fills in by itself, and what only names the training that was checked first.
        derived = {
            "train.steps": stage.command == "sft" and settings.sft.epochs,
            "model.step": scores and not settings.model.step,
            "model.path": scores and run.training,
        }
        if lines := [line for key, line in changes.items() if not derived.get(key)]:
            advice = f"Restore these, or delete {folder}, or choose another --workdir."
            raise UserError("\n".join([f"{workdir} follows another protocol:", *lines, advice]))
    if _scores_other_weights(run):
        raise UserError(f"{run.evaluation.workdir} does not score the end of this run's training. Delete it.")


def unplanned_differences(study: Study, root: str) -> list[str]:
    """The keys in which runs of one config differ although no arm sets them, as after calls with different flags."""
    firsts: dict[tuple[str, str], RunRecord] = {}
    keys: set[str] = set()
    for name, arm in study.arms.items():
        paths = [path for seed in study.seeds for path in workdirs_of(root, name, seed)]
        for workdir in filter(None, map(StoredRun.at, paths)):
            record = workdir.read_record()
            first = firsts.setdefault((arm.config, record.command), record)
            own = {"model.path", "model.step"} if record.command == "eval" else set()
            keys |= workdir.changes_to(first, also=_fixed_keys(record.command)).keys() - own
    return sorted(keys.difference(["seed"], *(arm.overrides for arm in study.arms.values())))


def _fixed_keys(command: str) -> set[str]:
    """An evaluation answers for the keys that say how a model is scored, and a training for the others."""
    fixed, training = set(keys_with(Effect.FIXED_IN_STUDY)), keys_with(Effect.TRAINING)
    return fixed.difference(training) if command == "eval" else fixed.intersection(training)


def _scores_other_weights(run: Run) -> bool:
    if not (run.training and (scored := StoredRun.at(run.evaluation.workdir))):
        return False
    if not is_finished(run.training.workdir):
        return True
    trained = locate_model(run.evaluation.settings.model)
    return scored.read_record().fingerprints.get("model.path") != trained.fingerprint()
