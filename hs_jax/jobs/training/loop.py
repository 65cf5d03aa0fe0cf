"""The training loop, for GRPO, PPO and SFT alike."""

import contextlib
from collections.abc import Iterator

from hs_jax.core.errors import EngineError, UserError
from hs_jax.core.terminal import say
from hs_jax.jobs.setup.compile_notice import announce_long_compiles
from hs_jax.jobs.setup.stopping import telling_what_is_saved
from hs_jax.jobs.training.heldout import lacks_episodes
from hs_jax.jobs.training.hosts.lockstep import a_follower_was_told_to_stop
from hs_jax.jobs.training.hosts.termination import Interrupted, StopRequest, Terminated, deferred_sigterm
from hs_jax.jobs.training.prepare import Plan
from hs_jax.jobs.training.stream import StepData
from hs_jax.jobs.training.trainer import Trainer, open_trainer
from hs_jax.workdir.writer import Workdir


def run_training(plan: Plan, workdir: Workdir) -> None:
    """Trains from the last checkpoint, or from the start, to `train.steps`."""
    trained = max(workdir.kept_steps(), default=0)
    announce_long_compiles()  # The kernels are compiled and checked before the learner exists.
    with (
        telling_what_is_saved(lambda: what_is_saved(workdir)),
        deferred_sigterm(a_follower_was_told_to_stop) as stop,
        open_trainer(plan, workdir, trained) as trainer,
    ):
        _start(trainer, trained)
        stop.defer_ctrl_c()
        with contextlib.closing(trainer.batches(trained + 1)) as batches:
            _train(trainer, batches, stop)


def what_is_saved(workdir: Workdir) -> str:
    """By the files, since a save goes on in the background and can fail there."""
    saved = max(workdir.kept_steps(), default=0)
    done = max((row["step"] for row in workdir.read_metrics()), default=0)
    lost = f"step {done}" if done == saved + 1 else f"steps {saved + 1} to {done}"
    again = f", and trains {lost} again" if done > saved else ""
    if not saved:
        return f"No checkpoint was saved, so the same command starts from the beginning{again}."
    return f"Step {saved} is saved in {workdir}. The same command goes on from there{again}."


def _start(trainer: Trainer, trained: int) -> None:
    if trained:
        say(f"Resuming after step {trained}.")
        if lacks_episodes(trainer.plan, trainer.workdir, 0):
            trainer.publish(0, untrained=True)
            trainer.evaluate_if_due(0)
    trainer.load(trained)
    trainer.publish(trained)
    trainer.evaluate_if_due(trained)


def _train(trainer: Trainer, batches: Iterator[StepData], stop: StopRequest) -> None:
    unsaved = 0  # The last step, while it has no checkpoint and the weights, the log and the stream are all at it.
    try:
        for data in batches:
            stop.honour()
            unsaved = 0
            metrics = trainer.update(data)
            try:
                if trainer.engine and not stop.asked:  # The checkpoint needs what time is left.
                    trainer.publish(data.step)
                    data.watch.lap("publish")
            finally:
                trainer.record(data, metrics)
                unsaved = data.step
            if trainer.saves_after(data.step):
                unsaved = 0  # A save that fails is not tried again.
                with stop.shielded():
                    trainer.save(data.step)
            stop.honour()
            trainer.evaluate_if_due(data.step)  # Last, so that a stop loses no training.
    except (Terminated, Interrupted, EngineError, UserError):
        if unsaved:
            with stop.shielded():
                trainer.save(unsaved)  # If the model has diverged, this raises that as the cause.
        raise
