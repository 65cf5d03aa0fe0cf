"""A branch is a run whose `model.path` is a workdir. It copies the weights that it starts from, and so stands alone."""

from dataclasses import replace

from hs_jax.core.config import flatten
from hs_jax.core.errors import UserError
from hs_jax.core.seeds import derive_seed
from hs_jax.core.settings import ModelSettings
from hs_jax.jobs.setup.models import Model, locate_model, start_of
from hs_jax.workdir import layout
from hs_jax.workdir.layout import Parent, RunRecord
from hs_jax.workdir.reader import StoredRun


def locate_start(settings: ModelSettings, workdir: StoredRun | None) -> tuple[Model, Parent | None]:
    """The model that the run in `workdir` starts from, and for a branch its parent."""
    if not (workdir and workdir.exists()):
        return _from_outside(settings)
    record, has_begun = workdir.read_record(), workdir.has_progress()
    stored, parent = flatten(record.config), record.parent
    is_same = stored.get("model.path") == settings.path and stored.get("model.step") == settings.step
    if not (parent and is_same and parent.step in workdir.kept_steps(layout.START)):
        return _without_a_copy(settings, record) if has_begun else _from_outside(settings)
    if not has_begun and _is_available(settings):  # Until a step is trained, a new try takes the parent as it is now.
        return _from_outside(settings)
    return start_of(workdir, settings.path, parent), parent


def seed_of_branch(command: str, seed: int, parent: Parent | None) -> int:
    """`seed` itself, unless an ancestor has drawn its batches from that.

    It depends on no path or step, so the arms of a study stay paired.
    """
    uses = parent.lineage.count((command, seed)) if parent else 0
    return derive_seed(seed, "branch", uses) % 2**31 if uses else seed


def _from_outside(settings: ModelSettings) -> tuple[Model, Parent | None]:
    model = locate_model(settings)
    if not model.workdir:
        return model, None
    record = model.workdir.read_record()
    lineage = [*(record.parent.lineage if record.parent else ()), (record.command, record.config.get("seed", 0))]
    return model, Parent(model.step, model.fingerprint(), record.trained_under, lineage)


def _without_a_copy(settings: ModelSettings, record: RunRecord) -> tuple[Model, Parent | None]:
    """Earlier releases stored only the parent's fingerprint, and drew a branch's batches from the plain seed."""
    model, parent = _from_outside(settings)
    if model.workdir and parent and parent.fingerprint != (begun_with := record.fingerprints.get("model.path")):
        kept = (replace(model, step=step) for step in model.workdir.kept_steps())
        step = next((one.step for one in kept if one.fingerprint() == begun_with), model.step)
        model, parent = _from_outside(replace(settings, step=step))
    return model, parent and replace(parent, lineage=record.parent.lineage if record.parent else ())


def _is_available(settings: ModelSettings) -> bool:
    try:
        return bool((run := StoredRun.at(settings.path)) and run.kept_step(settings.step or None))
    except UserError:
        return False
