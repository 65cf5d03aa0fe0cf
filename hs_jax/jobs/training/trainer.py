"""The parts of a live run: how they are opened and closed, and what the loop does with them."""

import contextlib
import shutil
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

from hs_jax.acting.rollout.pool import Pool
from hs_jax.acting.sglang.fleet import Fleet
from hs_jax.core.config import changed, values_of
from hs_jax.core.errors import UserError
from hs_jax.core.protocols import Feedback, PolicyEngine
from hs_jax.core.settings import Settings
from hs_jax.core.terminal import warn
from hs_jax.jobs.setup.loading import choose_kernels, copy_model_files, make_engine
from hs_jax.jobs.setup.pools import open_pool
from hs_jax.jobs.setup.precision import with_chosen_dtype
from hs_jax.jobs.setup.preflight import Arena
from hs_jax.jobs.training.best import Ranking
from hs_jax.jobs.training.changes import set_stale_evaluations_aside
from hs_jax.jobs.training.heldout import evaluate_if_due
from hs_jax.jobs.training.learner import Learner
from hs_jax.jobs.training.memory import free_device_bytes
from hs_jax.jobs.training.monitor.agreement import check_agreement
from hs_jax.jobs.training.monitor.display import Display
from hs_jax.jobs.training.monitor.profiling import with_trace
from hs_jax.jobs.training.prepare import Plan
from hs_jax.jobs.training.rollouts import RolloutStream
from hs_jax.jobs.training.stream import StepData, Stream
from hs_jax.jobs.training.supervised import SftStream
from hs_jax.learning.update.measures import FARTHEST, SKETCH, Metrics
from hs_jax.workdir.metrics_log import MetricsLog, finite_or_none
from hs_jax.workdir.tracking import tracking
from hs_jax.workdir.writer import Workdir

_LONG_RUN_STEPS = 20  # Such a run meets nearly every shape, so it compiles them all first and never stalls later.


@dataclass(frozen=True)
class Trainer:
    plan: Plan
    workdir: Workdir
    learner: Learner
    engine: PolicyEngine | None  # SFT without an evaluation has neither this nor a pool.
    pool: Pool | None
    stream: Stream
    log: MetricsLog
    display: Display
    ranking: Ranking

    def load(self, step: int) -> None:
        """From the checkpoint of `step`, or for step 0 from the model."""
        if self.plan.parent and not self.plan.model.copy_of:
            self.display.activity("copying the parent's weights")
            self.workdir.sync()  # The copy is of no use without the record and the tokenizer.
            self.learner.copy_start(self.plan.parent)
        stream_state = self.learner.start(step)
        if step:
            self.stream.state = stream_state
            for role, fault in self.learner.faults(thorough=True).items():
                raise UserError(
                    f"The {role} in {self.workdir.checkpoints / str(step)} has diverged: {fault}. Move that "
                    "checkpoint out of its folder, and the one before it is the last."
                )
        if _compiles_ahead(self.plan, step):
            self.display.activity("compiling")
            self.learner.compile()

    def batches(self, first_step: int) -> Generator[StepData]:
        train = self.plan.settings.train
        with contextlib.closing(self.stream.batches(first_step, train.steps)) as batches:
            if train.profile and first_step <= train.steps:  # The second step, since the first may compile.
                yield from with_trace(batches, min(1, train.steps - first_step), self.workdir.tensorboard)
            else:
                yield from batches

    def update(self, data: StepData) -> Metrics:
        self.display.activity("update")
        metrics = self.learner.train(data.step, data.batches)
        self._refuse_if_diverged(data.step, thorough=False)
        if isinstance(self.engine, Fleet) and self.learner.in_float32:
            check_agreement({"step": data.step, **data.metrics, **metrics}, self.engine, self.learner.is_exact)
        del metrics[FARTHEST]
        if self.learner.encoder and (encoded := self.learner.encoder.take_count()):
            metrics["images_encoded"] = encoded
        data.watch.lap("update")
        return metrics

    def publish(self, step: int, *, untrained: bool = False) -> None:
        if self.engine:
            self.engine.publish(self.learner.policy_for_sampling(untrained=untrained), step)

    def record(self, data: StepData, update_metrics: Metrics) -> None:
        """Tells the scheduler, the log and the user how a step went."""
        row = {"step": data.step, **data.metrics, **update_metrics, "seconds": data.watch.laps}
        sketch = row.pop(SKETCH, None)
        try:
            row |= self.stream.observe(
                Feedback(
                    step=data.step, assignments=data.assignments, metrics=finite_or_none(row), gradient_sketch=sketch
                )
            )
        finally:  # A plugin's failure leaves the step in the log.
            self.display.step_done(row)
            self.log.write(row)
        skipped = [
            f"The {whose}gradient is not finite. That update was SKIPPED and changed nothing."
            for key, whose in {"update_skipped": "", "critic_update_skipped": "critic's "}.items()
            if row.get(key)
        ]
        for warning in (*skipped, *self.stream.warnings(data, self.log.rows)):
            warn(f"step {data.step}: {warning}")

    def saves_after(self, step: int) -> bool:
        """Any step that is evaluated may turn out the best."""
        settings = self.plan.settings
        is_ranked = bool(settings.checkpoint.best) and step % settings.eval.every == 0
        return is_ranked or step % settings.checkpoint.every == 0 or step == settings.train.steps

    def save(self, step: int) -> None:
        self._refuse_if_diverged(step, thorough=True)  # It would push out a good checkpoint.
        self.workdir.sync()  # So that a checkpoint is never ahead of the log.
        self.learner.save(step, self.stream.state, self.ranking.protected)

    def evaluate_if_due(self, step: int) -> None:
        if figures := evaluate_if_due(self.plan, self.workdir, self.pool, step):
            self.log.add(step, figures)
            self.ranking.add(step)

    def _refuse_if_diverged(self, step: int, *, thorough: bool) -> None:
        for role, fault in self.learner.faults(thorough=thorough).items():
            key = "ppo.critic_learning_rate" if role == "critic" else "optimizer.learning_rate"
            raise UserError(
                f"The {role} has diverged by step {step}: {fault}. That step is not saved, and earlier checkpoints are "
                f"kept. Lower {key}={values_of(self.plan.settings)[key]:g}, and resume with --change."
            )


@contextlib.contextmanager
def open_trainer(plan: Plan, workdir: Workdir, trained: int) -> Iterator[Trainer]:
    """With the workdir cut back to step `trained`, and no weights loaded yet."""
    settings = with_chosen_dtype(plan.settings, plan.model, workdir)
    with contextlib.ExitStack() as stack:
        track = stack.enter_context(tracking(plan.settings, workdir))
        learner = stack.enter_context(contextlib.closing(_prepared_learner(settings, plan, workdir)))
        engine, pool = None, None
        if isinstance(plan.source, Arena) or plan.evaluator:
            ahead, routes = _compiles_ahead(plan, trained), learner.row_form.experts is not None
            engine = make_engine(settings, plan.model, workdir, learner.score_sequence, ahead, routes, learner.encoder)
            stack.callback(engine.close)
            pool = stack.enter_context(open_pool(settings, engine, workdir))

        _prepare_workdir(plan, workdir, trained, settings.model.dtype)
        log = stack.enter_context(contextlib.closing(MetricsLog(workdir.metrics, workdir.tensorboard, trained)))
        log.followers.append(track)
        display = stack.enter_context(contextlib.closing(Display(trained, settings.train.steps)))
        seeded = changed(settings, {"seed": plan.data_seed})
        if isinstance(plan.source, Arena):
            assert pool is not None
            stream: Stream = RolloutStream(seeded, plan.source, learner, pool, workdir, display.activity)
        else:
            stream = SftStream(replace(plan, settings=seeded), plan.source, learner)
        yield Trainer(plan, workdir, learner, engine, pool, stream, log, display, Ranking(plan, workdir))


def _compiles_ahead(plan: Plan, trained: int) -> bool:
    return plan.settings.train.steps - trained >= _LONG_RUN_STEPS


def _prepared_learner(settings: Settings, plan: Plan, workdir: Workdir) -> Learner:
    # With the step named, every host starts from the same one of a workdir that is still training.
    settings, supervised = changed(settings, {"model.step": plan.model.step}), not isinstance(plan.source, Arena)
    learner, kernels = Learner(), choose_kernels(settings.model, plan.model)
    learner.prepare(settings, workdir, kernels, supervised, free_device_bytes(), plan.model.copy_of)
    return learner


def _prepare_workdir(plan: Plan, workdir: Workdir, trained: int, dtype: str) -> None:
    takes_model = trained == 0 and not plan.model.copy_of
    if takes_model and plan.model.folder.is_relative_to(workdir.model):
        raise UserError(f"model.path lies in {workdir.model}, which the run writes. Choose another --workdir.")
    # These two come first, so that a record never stands beside what belongs to the one before it.
    if not plan.model.copy_of:
        workdir.forget_start()
    set_stale_evaluations_aside(plan, workdir, trained)
    workdir.write_record(plan.record, dtype)
    workdir.forget_after(trained)
    if takes_model:
        shutil.rmtree(workdir.model, ignore_errors=True)
        copy_model_files(plan.model, workdir.model)
