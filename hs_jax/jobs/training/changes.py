"""Settings that change on a resume: their record, and the evaluations that they outdate."""

from dataclasses import replace

from hs_jax.core.effects import Effect
from hs_jax.core.errors import UserError
from hs_jax.core.settings import keys_with
from hs_jax.core.terminal import say
from hs_jax.jobs.training.prepare import Plan
from hs_jax.workdir.layout import Change
from hs_jax.workdir.writer import Workdir

# The steerable keys on which an evaluation's score depends. A dropped episode keeps its reward.
SCORING_KEYS = sorted(
    set(keys_with(Effect.STEERABLE)).difference(keys_with(Effect.TRAINING), ["rollout.max_dead_leaves"])
)


def with_changes(plan: Plan, workdir: Workdir, trained: int) -> Plan:
    """Adds the changes of earlier resumes and of this one, which is known to be allowed, and shows them."""
    if not workdir.has_progress():
        return plan
    new = [Change(trained, key, *values) for key, values in workdir.differences(plan.record).items()]
    if new and trained == plan.settings.train.steps:
        raise UserError(
            f"{workdir} has finished its {trained} steps, so a new {new[0].key} would change nothing. "
            "Raise train.steps or sft.epochs too."
        )
    # If the user has gone back to an earlier checkpoint, a change holds from there.
    earlier = [replace(change, step=min(change.step, trained)) for change in workdir.read_record().changes]
    for change in (changes := [*earlier, *new]):
        say(f"From step {change.step + 1} on, {change.key} is {change.new!r}. It was {change.old!r}.")
    return replace(plan, changes=changes)


def set_stale_evaluations_aside(plan: Plan, workdir: Workdir, trained: int) -> None:
    """Otherwise new limits would pass for progress, and a stopped evaluation would be completed under others."""
    keys = [key for key in workdir.differences(plan.record) if key in SCORING_KEYS] if trained else []
    if keys and (aside := workdir.set_evaluations_aside()):
        say(f"The evaluations so far had another {', '.join(keys)}, so they do not compare. They are now in {aside}.")
