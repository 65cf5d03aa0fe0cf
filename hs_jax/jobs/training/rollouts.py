"""The stream of GRPO and PPO: schedule, sample, store, pack."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from hs_jax.acting.rollout.episode import EpisodeSpec
from hs_jax.acting.rollout.pool import Pool, map_concurrently, plan_episodes
from hs_jax.acting.tasks.catalog import open_catalog
from hs_jax.core.background import BackgroundLoop, wait_for
from hs_jax.core.errors import UserError
from hs_jax.core.plugins import call_plugin
from hs_jax.core.protocols import Assignment, Feedback, Scheduler
from hs_jax.core.seeds import derive_seed
from hs_jax.core.settings import Settings
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.store import write_episodes
from hs_jax.jobs.setup.preflight import Arena
from hs_jax.jobs.training.learner import Learner
from hs_jax.jobs.training.monitor.diagnosis import FailureWatch, warnings_for
from hs_jax.jobs.training.monitor.metrics import episode_metrics
from hs_jax.jobs.training.refill import count_refilled, sample_with_refills, stand_ins_of
from hs_jax.jobs.training.stream import StepData, Stopwatch
from hs_jax.learning.schedule.bandit import HarnessBandit
from hs_jax.learning.schedule.pipeline import RepeatingScheduler, task_batches
from hs_jax.learning.update.batch import Batch, grpo_batch, split_into_minibatches
from hs_jax.learning.update.ppo import ppo_batches
from hs_jax.workdir.writer import Workdir

_SCHEDULER = ("initial_state", "assign", "observe")
_Started = tuple[tuple[Assignment, ...], Future[list[Episode]]]


class RolloutStream:
    """When the loop asks for step n, the weights are those of step n - 1, and sampling starts up to step n + staleness.

    So no weights or feedback that a step uses are older than that. A checkpoint holds the scheduler's state for each
    of those steps, so that a resume assigns them as before.
    """

    def __init__(
        self,
        settings: Settings,
        arena: Arena,
        learner: Learner,
        pool: Pool,
        workdir: Workdir,
        show_activity: Callable[[str], None],
    ) -> None:
        self._settings, self._environment, self._learner = settings, arena.environment, learner
        self._pool, self._workdir, self._show_activity = pool, workdir, show_activity
        self._arena, self._scheduler = arena, _make_scheduler(settings, arena)
        self._states = [self._scheduler.initial_state()] * (settings.train.staleness + 1)
        # All steps share these. The earlier goes first, and the next fills the room that its last episodes leave.
        self._slots = asyncio.Semaphore(settings.rollout.concurrency)
        self._episodes_left: dict[int, int] = {}
        self._awaited: int | None = None
        self._failures = FailureWatch()

    @property
    def state(self) -> Any:
        return self._states if self._settings.train.staleness else self._states[0]

    @state.setter
    def state(self, stored: Any) -> None:
        self._states = stored if self._settings.train.staleness else [stored]

    def batches(self, first_step: int, last_step: int) -> Generator[StepData]:
        settings, started = self._settings, dict[int, _Started]()
        with contextlib.closing(BackgroundLoop("episodes")) as background:
            for step in range(first_step, last_step + 1):
                watch = Stopwatch()
                for ahead, state in zip(range(step, last_step + 1), self._states, strict=False):
                    if ahead not in started:
                        started[ahead] = self._start(ahead, state, background)
                assignments, batch = started.pop(step)
                self._awaited = step
                episodes = wait_for(batch)
                self._awaited = None
                watch.lap("rollout")
                write_episodes(self._workdir.episodes_of(step), episodes)
                self._failures.check(step, episodes)
                watch.lap("store")
                seed = derive_seed(settings.seed, "minibatches", step)
                aside = [episode for episode in episodes if episode.set_aside]
                parts = split_into_minibatches(
                    [e for e in episodes if not e.set_aside], settings.train.minibatches, seed
                )
                batches = self._pack(parts)
                watch.lap("pack")
                advantages = [advantage for batch in batches for advantage in batch.advantages]
                # Over all that was sampled, or a refill would pass for progress.
                metrics = episode_metrics([*itertools.chain(*parts, aside)], advantages + [0.0] * len(aside))
                if settings.train.refill:
                    metrics["groups_refilled"] = count_refilled(episodes, assignments)
                yield StepData(step, batches, metrics, watch, assignments, episodes)

    def observe(self, feedback: Feedback) -> Mapping[str, Any]:
        scheduler = self._scheduler
        assigned_from, *self._states = *self._states, scheduler.observe(self._states[-1], feedback)
        if isinstance(scheduler, HarnessBandit):
            return scheduler.metrics(feedback.step, assigned_from, self._states[-1])
        return {}

    def warnings(self, data: StepData, rows: Sequence[Mapping[str, Any]]) -> list[str]:
        return warnings_for(rows, data.episodes)

    def _start(self, step: int, state: Any, background: BackgroundLoop) -> _Started:
        if not (assignments := tuple(self._scheduler.assign(step, state))):
            raise UserError(f"schedule.plugin assigned nothing to step {step}.")
        sample = functools.partial(self._sample, step, self._likely_tasks(step + 1))
        rounds = self._settings.train.refill
        return assignments, background.submit(sample_with_refills(sample, assignments, self._further(step), rounds))

    async def _sample(self, step: int, following: Sequence[str], assignments: Sequence[Assignment]) -> list[Episode]:
        upcoming = tuple(dict.fromkeys([*(pair.task for pair in assignments), *following]))
        planned = plan_episodes(assignments, step, self._settings.seed, self._environment)
        specs = [replace(spec, upcoming=upcoming) for spec in planned]
        self._episodes_left[step] = len(specs)
        return await map_concurrently(self._run, specs, self._settings.rollout.concurrency, self._slots)

    def _likely_tasks(self, step: int) -> list[str]:
        """For their images. Our own schedules choose tasks without regard to feedback. A plugin's may not."""
        has_images = open_catalog(self._environment.suites, self._environment.tasks).has_own_images
        if not has_images or self._settings.schedule.plugin or step > self._settings.train.steps:
            return []
        return [pair.task for pair in self._scheduler.assign(step, self._states[-1])]

    def _further(self, step: int) -> Callable[[str], Iterator[str]]:
        """In an order of this step's own, so that a refill moves no later step's tasks."""
        settings, sets = self._settings, [tasks for tasks, _ in self._arena.mix] or [self._arena.tasks]
        return stand_ins_of(sets, settings.train.tasks_per_step, derive_seed(settings.seed, "refill", step))

    async def _run(self, spec: EpisodeSpec) -> Episode:
        episode = await self._pool.run(spec)
        self._episodes_left[spec.step] -= 1
        if spec.step == self._awaited:
            self._show_activity(f"{self._episodes_left[spec.step]} episodes left")
        return episode

    def _pack(self, minibatches: Sequence[Sequence[Episode]]) -> list[Batch]:
        settings, shape = self._settings, (self._learner.buckets, self._learner.rows_per_batch)
        form = self._learner.row_form
        if settings.loss.algorithm == "ppo":
            return ppo_batches(minibatches, self._learner.values, settings.loss, settings.ppo, *shape, form)
        skip, response_tokens = settings.train.skip_flat_groups, settings.rollout.max_response_tokens
        return [grpo_batch(episodes, settings.loss, *shape, skip, response_tokens, form) for episodes in minibatches]


def _make_scheduler(settings: Settings, arena: Arena) -> Scheduler:
    batches = task_batches(arena.tasks, settings.train.tasks_per_step, settings.seed, arena.mix)
    if settings.schedule.plugin:
        return call_plugin(settings.schedule.plugin, batches, arena.harnesses, settings.seed, needs=_SCHEDULER)
    if settings.schedule.kind == "bandit":
        return HarnessBandit(batches, arena.harnesses, settings.bandit, settings.seed)
    return RepeatingScheduler(batches, arena.harnesses, settings.schedule, settings.seed)
