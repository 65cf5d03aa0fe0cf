"""The training loop, for GRPO, PPO and SFT alike."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable

from hs_jax.errors import EngineError, UserError
from hs_jax.experiment.loading import choose_kernels, make_engine
from hs_jax.experiment.preflight import Arena
from hs_jax.experiment.terminal import say, warn
from hs_jax.experiment.workdir import Workdir
from hs_jax.learn.measures import SKETCH, Metrics
from hs_jax.model_files import copy_description
from hs_jax.protocols import Feedback
from hs_jax.report.tracking import tracking
from hs_jax.rollout.pool import Pool, open_pool
from hs_jax.training.display import Display
from hs_jax.training.heldout import evaluate_if_due, lacks_episodes
from hs_jax.training.hosts import a_follower_was_told_to_stop
from hs_jax.training.learner import Learner
from hs_jax.training.metrics_log import MetricsLog, finite_or_none
from hs_jax.training.plan import Plan
from hs_jax.training.profiling import with_trace
from hs_jax.training.rollouts import RolloutStream
from hs_jax.training.stream import StepData, Stream
from hs_jax.training.supervised import SftStream
from hs_jax.training.termination import Interrupted, Terminated, deferred_sigterm

_LONG_RUN_STEPS = 20  # Such a run meets nearly every shape, so it compiles them all first and never stalls later.


def run_training(plan: Plan, workdir: Workdir) -> None:
    """Trains from the last checkpoint, or from the start, to `train.steps`."""
    settings, last_step = plan.settings, plan.settings.train.steps
    with contextlib.ExitStack() as stack:
        stop = stack.enter_context(deferred_sigterm(a_follower_was_told_to_stop))
        track = stack.enter_context(tracking(settings, workdir))
        learner = stack.enter_context(contextlib.closing(_prepared_learner(plan, workdir)))
        trained = max(workdir.kept_steps(), default=0)
        compile_ahead = last_step - trained >= _LONG_RUN_STEPS
        engine, pool = None, None
        if isinstance(plan.source, Arena) or plan.evaluator:
            engine = make_engine(settings, plan.model, workdir, learner.score_sequence, compile_ahead)
            stack.callback(engine.close)
            pool = stack.enter_context(open_pool(settings, engine))

        _begin(plan, workdir, trained)
        log = stack.enter_context(contextlib.closing(MetricsLog(workdir.metrics, workdir.tensorboard, trained)))
        log.followers.append(track)
        display = stack.enter_context(contextlib.closing(Display(trained, last_step)))
        stream = _make_stream(plan, learner, pool, workdir, display.activity)
        if trained:
            say(f"Resuming after step {trained}.")
            if engine and lacks_episodes(plan, workdir, 0):
                engine.publish(learner.policy_for_sampling(untrained=True), 0)
                log.add(0, evaluate_if_due(plan, workdir, pool, 0))
            stream.state = learner.start(trained)
        else:
            learner.start(0)
        if compile_ahead:
            display.activity("compiling")
            learner.compile()
        if engine:
            engine.publish(learner.policy_for_sampling(), trained)
        log.add(trained, evaluate_if_due(plan, workdir, pool, trained))

        unsaved = 0  # The last step, while it has no checkpoint and the weights, the log and the stream are all at it.

        def save() -> None:
            nonlocal unsaved
            step, unsaved = unsaved, 0
            workdir.sync()  # So that a checkpoint is never ahead of the log.
            learner.save(step, stream.state)

        batches = stack.enter_context(contextlib.closing(stream.batches(trained + 1, last_step)))
        if settings.train.profile and trained < last_step:  # The second step, since the first may compile.
            traced = with_trace(batches, min(1, last_step - trained - 1), workdir.tensorboard)
            batches = stack.enter_context(contextlib.closing(traced))
        stop.defer_ctrl_c()
        try:
            for data in batches:
                stop.honour()
                display.activity("update")
                trained, unsaved = data.step, 0
                update_metrics = learner.train(trained, data.batches)
                data.watch.lap("update")
                try:
                    if engine and not stop.asked:  # The checkpoint needs what time is left.
                        engine.publish(learner.policy_for_sampling(), trained)
                        data.watch.lap("publish")
                finally:
                    _report(data, update_metrics, stream, log, display)
                    unsaved = trained
                if trained % settings.checkpoint.every == 0 or trained == last_step:
                    save()
                stop.honour()
                log.add(trained, evaluate_if_due(plan, workdir, pool, trained))  # Last: a stop loses no training.
        except (Terminated, Interrupted, EngineError, UserError):
            if unsaved:
                say(f"Stopping. Keeping step {unsaved}; run this again to go on.")
                save()
            raise


def _report(data: StepData, update_metrics: Metrics, stream: Stream, log: MetricsLog, display: Display) -> None:
    row = {"step": data.step, **data.metrics, **update_metrics, "seconds": data.watch.laps}
    sketch = row.pop(SKETCH, None)
    try:
        row |= stream.observe(Feedback(data.step, data.assignments, finite_or_none(row), sketch))
    finally:  # A plugin's failure leaves the step in the log.
        display.step_done(row)
        log.write(row)
    for key, whose in {"update_skipped": "", "critic_update_skipped": "critic's "}.items():
        if row.get(key):
            warn(f"step {data.step}: The {whose}gradient is not finite. That update was SKIPPED and changed nothing.")
    for warning in stream.warnings(data, log.rows):
        warn(f"step {data.step}: {warning}")


def _prepared_learner(plan: Plan, workdir: Workdir) -> Learner:
    # With the step named, every host starts from the same one of a workdir that is still training.
    model = dataclasses.replace(plan.settings.model, step=plan.model.step)
    learner, kernels = Learner(), choose_kernels(model, plan.model)
    learner.prepare(
        dataclasses.replace(plan.settings, model=model), workdir, kernels, not isinstance(plan.source, Arena)
    )
    return learner


def _begin(plan: Plan, workdir: Workdir, trained: int) -> None:
    if trained == 0 and plan.model.folder.is_relative_to(workdir.model):
        raise UserError(f"model.path lies in {workdir.model}, which the run writes. Choose another --workdir.")
    workdir.write_record(plan.record)
    workdir.forget_after(trained)
    if trained == 0:
        shutil.rmtree(workdir.model, ignore_errors=True)
        copy_description(plan.model.folder, workdir.model)


def _make_stream(
    plan: Plan, learner: Learner, pool: Pool | None, workdir: Workdir, show_activity: Callable[[str], None]
) -> Stream:
    if not isinstance(plan.source, Arena):
        return SftStream(plan, plan.source, learner)
    assert pool is not None
    return RolloutStream(plan.settings, plan.source, learner, pool, workdir, show_activity)
