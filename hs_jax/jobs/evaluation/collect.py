"""Runs the episodes that an evaluation still lacks."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from rich.progress import TimeRemainingColumn

from hs_jax.acting.rollout.episode import Environment, EpisodeSpec
from hs_jax.acting.rollout.failures import describe_failures, lacks_its_image, stop_because_of
from hs_jax.acting.rollout.pool import Pool, map_concurrently
from hs_jax.core.seeds import derive_seed
from hs_jax.core.terminal import progress_bar, say, warn
from hs_jax.core.trajectory.episode import Episode
from hs_jax.workdir.layout import Cell
from hs_jax.workdir.results import ResultLog, is_worth_retrying

MAX_FAILURES, AMONG_THE_LAST = 25, 40
_LOG_SECONDS = 60
_TASKS_AHEAD = 16  # Whose images are prepared meanwhile.


def collect(
    cells: Sequence[Cell],
    environment: Environment,
    pool: Pool,
    folder: Path,
    *,
    seed: int,
    retries: int,
    step: int = 0,
) -> None:
    """An episode's seed does not depend on `step`, so that two steps meet the same draws."""
    log = ResultLog(folder, cells)
    # Those that failed before may always fail, so they come last and do not count towards a stop.
    missing = sorted((cell for cell in cells if cell not in log.results), key=log.failed_before.__contains__)
    tasks = list(dict.fromkeys(cell.task for cell in missing))
    following = {task: tuple(tasks[index + 1 : index + 1 + _TASKS_AHEAD]) for index, task in enumerate(tasks)}
    failures, crashes, imageless = list[Episode](), list[str](), set[str]()
    latest = deque[Episode | None](maxlen=AMONG_THE_LAST)  # None for each that counts as no failure.
    done, logged = len(cells) - len(missing), time.monotonic()

    async def run(cell: Cell) -> None:
        nonlocal done, logged
        own_seed, task_seed = derive_seed(seed, "eval", *cell), derive_seed(seed, "eval", cell.task, cell.run)
        spec = EpisodeSpec(
            cell.task, cell.harness, step, cell.run, own_seed, environment, task_seed, following[cell.task]
        )
        episode = await _with_retries(spec, pool, retries)
        log.add(episode)
        done += 1
        bar.update(bar_task, completed=done)
        if bar.disable and time.monotonic() - logged > _LOG_SECONDS:
            say(f"episodes {done}/{len(cells)}")
            logged = time.monotonic()
        if episode.grade is None:
            failures.append(episode)
        elif episode.grade.crashed:
            crashes.append(f"{episode.task}: {episode.grade.output.strip()[-300:]}")
        if lacks_its_image(episode):  # Each such task counts once.
            if cell.task in imageless:
                return
            imageless.add(cell.task)
        latest.append(episode if is_worth_retrying(episode) and cell not in log.failed_before else None)
        if len(failed := [one for one in latest if one]) >= MAX_FAILURES:
            raise stop_because_of(failed, f"{len(failed)} of the last {len(latest)} episodes failed")

    with progress_bar("episodes", TimeRemainingColumn()) as bar:
        bar_task = bar.add_task("", total=len(cells), completed=done)
        asyncio.run(map_concurrently(run, missing, environment.rollout.concurrency))
    if failures:
        warn(f"{len(failures)} of {len(cells)} episodes failed and have no score: {describe_failures(failures)}")
    if crashes:
        warn(f"In {len(crashes)} of {len(cells)} episodes the grader crashed or hung, and gave 0. First {crashes[0]}")


async def _with_retries(spec: EpisodeSpec, pool: Pool, retries: int) -> Episode:
    episode = await pool.run(spec)
    for _ in range(retries):
        if is_worth_retrying(episode):
            episode = await pool.run(spec)
    return episode
