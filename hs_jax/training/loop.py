"""The training loop, for GRPO and SFT alike."""

import contextlib
import shutil

from hs_jax.errors import UserError
from hs_jax.experiment.checkpoints import Checkpoints
from hs_jax.experiment.loading import load_weights, make_engine
from hs_jax.experiment.preflight import Arena
from hs_jax.experiment.terminal import say, warn
from hs_jax.experiment.workdir import Workdir
from hs_jax.learn.state import abstract_state, initial_state
from hs_jax.learn.step import train_step
from hs_jax.model_files import copy_description
from hs_jax.protocols import Engine
from hs_jax.training.display import Display
from hs_jax.training.grpo import GrpoStream
from hs_jax.training.heldout import evaluate_if_due, lacks_episodes
from hs_jax.training.learner import Learner
from hs_jax.training.metrics_log import MetricsLog
from hs_jax.training.plan import Plan
from hs_jax.training.stream import Stream
from hs_jax.training.supervised import SftStream


def run_training(plan: Plan, workdir: Workdir) -> None:
    """Trains from the last checkpoint, or from the start, to `train.steps`."""
    settings, last_step = plan.settings, plan.settings.train.steps
    with contextlib.ExitStack() as stack:
        learner = Learner(plan)
        samples = isinstance(plan.source, Arena) or plan.evaluator
        engine = stack.enter_context(contextlib.closing(make_engine(settings, plan.model))) if samples else None

        trained = max(workdir.kept_steps(), default=0)
        _begin(plan, workdir, trained)
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(workdir.checkpoints, settings.checkpoint)))
        log = stack.enter_context(contextlib.closing(MetricsLog(workdir.metrics, workdir.tensorboard, trained)))
        display = stack.enter_context(contextlib.closing(Display(trained, last_step)))
        stream = _make_stream(plan, learner, engine, workdir, display)
        if trained:
            say(f"Resuming after step {trained}.")
            if engine and lacks_episodes(plan, workdir, 0):
                engine.publish(load_weights(plan.model, learner.mesh), 0)
                log.add(0, evaluate_if_due(plan, workdir, engine, 0))
            state, stream.state = checkpoints.restore(trained, abstract_state(learner.architecture, learner.mesh))
        else:
            state = initial_state(load_weights(plan.model, learner.mesh), learner.mesh)
        if engine:
            engine.publish(state.params, trained)
        log.add(trained, evaluate_if_due(plan, workdir, engine, trained))

        for data in stream.batches(trained + 1, last_step):
            step, watch = data.step, data.watch
            display.activity("update")
            state, update_metrics = train_step(learner.update, state, data.batch, learner.reference)
            watch.lap("update")
            if engine:
                engine.publish(state.params, step)
                watch.lap("publish")
            row = {"step": step, **data.metrics, **update_metrics, "seconds": watch.laps}
            display.step_done(row)
            log.write(row)
            if row["update_skipped"]:
                warn(f"step {step}: The gradient is not finite. The update was SKIPPED and the weights are unchanged.")
            for warning in stream.observe(data, log.rows):
                warn(f"step {step}: {warning}")
            if step % settings.checkpoint.every == 0 or step == last_step:
                workdir.sync()  # So that a checkpoint is never ahead of the log.
                checkpoints.save(step, state, stream.state)
            log.add(step, evaluate_if_due(plan, workdir, engine, step))  # Last, so that stopping it loses no training.


def _begin(plan: Plan, workdir: Workdir, trained: int) -> None:
    if trained == 0 and plan.model.folder.is_relative_to(workdir.model):
        raise UserError(f"model.path lies in {workdir.model}, which the run writes. Choose another --workdir.")
    workdir.write_record(plan.record)
    workdir.forget_after(trained)
    if trained == 0:
        shutil.rmtree(workdir.model, ignore_errors=True)
        copy_description(plan.model.folder, workdir.model)


def _make_stream(plan: Plan, learner: Learner, engine: Engine | None, workdir: Workdir, display: Display) -> Stream:
    if not isinstance(plan.source, Arena):
        return SftStream(plan, plan.source, learner)
    assert engine is not None
    return GrpoStream(plan.settings, plan.source, learner, engine, workdir, display.activity)
