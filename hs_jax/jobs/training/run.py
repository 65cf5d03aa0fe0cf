"""The ways into a training run."""

import contextlib
import os
from collections.abc import Callable

from ml_collections import ConfigDict

from hs_jax.analysis.report.write import leave_report
from hs_jax.core.config import settings_of
from hs_jax.core.errors import UserError
from hs_jax.core.settings import Settings
from hs_jax.core.terminal import say
from hs_jax.jobs.setup.inputs import forget_inputs
from hs_jax.jobs.training.best import print_best
from hs_jax.jobs.training.changes import with_changes
from hs_jax.jobs.training.heldout import lacks_episodes, print_before_and_after
from hs_jax.jobs.training.hosts.cluster import read_cluster
from hs_jax.jobs.training.monitor.exposure import print_exposure
from hs_jax.jobs.training.prepare import Plan, plan_rl, plan_sft
from hs_jax.learning.kernels.gpu_memory import ask_for_gpu_memory
from hs_jax.workdir.reader import StoredRun
from hs_jax.workdir.writer import Workdir


def train(config: ConfigDict, workdir: str | os.PathLike[str], *, change: bool = False) -> None:
    """Trains with GRPO or PPO, or resumes the run in `workdir`. Raises `UserError` for a mistake in the config.

    With `change`, a resume may have another learning rate or like setting, and records that.
    """
    _run(settings_of(config), workdir, plan_rl, change)


def sft(config: ConfigDict, workdir: str | os.PathLike[str], *, change: bool = False) -> None:
    """Trains on the replies in `sft.data`, or resumes the run in `workdir`. `change` is as for `train`."""
    _run(settings_of(config), workdir, plan_sft, change)


def _run(
    settings: Settings, workdir: str | os.PathLike[str], make_plan: Callable[[Settings, StoredRun], Plan], change: bool
) -> None:
    ask_for_gpu_memory()
    forget_inputs()
    if (cluster := read_cluster()) is None:
        _lead(Workdir(workdir), make_plan(settings, StoredRun(workdir)), change)
        return
    from hs_jax.jobs.training.hosts import lockstep
    from hs_jax.jobs.training.learner import Learner

    lockstep.join(cluster)
    if cluster.process_id == 0:
        with lockstep.leading():
            _lead(Workdir(workdir), make_plan(settings, StoredRun(workdir)), change)
    else:
        with contextlib.closing(Learner()) as learner:
            lockstep.follow(learner)


def _lead(workdir: Workdir, plan: Plan, change: bool) -> None:
    with workdir.lock():
        workdir.check_same_run(plan.record, change)
        trained, last_step = max(workdir.kept_steps(), default=0), plan.settings.train.steps
        if trained > last_step:
            raise UserError(f"train.steps={last_step}, but {workdir} is already at step {trained}.")
        plan = with_changes(plan, workdir, trained)
        if trained == last_step and not any(lacks_episodes(plan, workdir, step) for step in (0, trained)):
            say(f"{workdir} has finished its {trained} steps. Raise train.steps or sft.epochs to go on.")
        else:
            from hs_jax.jobs.training.loop import run_training  # JAX takes seconds to import; mistakes are told first.

            run_training(plan, workdir)
        print_exposure(plan, workdir)
        print_before_and_after(plan, workdir)
        print_best(plan, workdir)
        leave_report(workdir)
