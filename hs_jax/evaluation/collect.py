"""Runs the episodes that an evaluation still lacks."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.progress import TimeRemainingColumn

from hs_jax.errors import UserError
from hs_jax.evaluation.results import Cell, Result, ResultLog, is_worth_retrying
from hs_jax.experiment.terminal import progress_bar, say, warn
from hs_jax.rollout.episode import Environment, EpisodeSpec
from hs_jax.rollout.pool import Pool, map_concurrently
from hs_jax.seeds import derive_seed
from hs_jax.trajectory.episode import Episode

MAX_FAILURES_IN_A_ROW = 25
_LOG_SECONDS = 60


def collect(
    cells: Sequence[Cell],
    environment: Environment,
    pool: Pool,
    folder: Path,
    *,
    seed: int,
    retries: int,
    step: int = 0,
) -> Mapping[Cell, Result]:
    """An episode's seed does not depend on `step`, so that two steps meet the same draws."""
    log = ResultLog(folder, cells)
    # Those that failed before may always fail, so they come last and do not count as a streak.
    missing = sorted((cell for cell in cells if cell not in log.results), key=log.failed_before.__contains__)
    failures: list[Episode] = []
    in_a_row, done, logged = 0, len(cells) - len(missing), time.monotonic()

    async def run(cell: Cell) -> None:
        nonlocal in_a_row, done, logged
        spec = EpisodeSpec(cell.task, cell.harness, step, cell.run, derive_seed(seed, "eval", *cell), environment)
        episode = await _with_retries(spec, pool, retries)
        log.add(episode)
        done += 1
        bar.update(bar_task, completed=done)
        if bar.disable and time.monotonic() - logged > _LOG_SECONDS:
            say(f"episodes {done}/{len(cells)}")
            logged = time.monotonic()
        if episode.grade is None:
            failures.append(episode)
        in_a_row = in_a_row + (cell not in log.failed_before) if is_worth_retrying(episode) else 0
        if in_a_row >= MAX_FAILURES_IN_A_ROW:
            raise UserError(
                f"{in_a_row} episodes in a row failed: {episode.failure}\nFix that and run again to resume."
            )

    with progress_bar("episodes", TimeRemainingColumn()) as bar:
        bar_task = bar.add_task("", total=len(cells), completed=done)
        asyncio.run(map_concurrently(run, missing, environment.rollout.concurrency))
    if failures:
        warn(f"{len(failures)} of {len(cells)} episodes failed and have no score. The first: {failures[0].failure}")
    return log.results


async def _with_retries(spec: EpisodeSpec, pool: Pool, retries: int) -> Episode:
    episode = await pool.run(spec)
    for _ in range(retries):
        if is_worth_retrying(episode):
            episode = await pool.run(spec)
    return episode
