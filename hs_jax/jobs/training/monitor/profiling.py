"""A JAX profiler trace of one whole step."""

from collections.abc import Generator, Iterator
from pathlib import Path

import jax

from hs_jax.core.terminal import say
from hs_jax.jobs.training.stream import StepData


def with_trace(batches: Iterator[StepData], skipped: int, folder: Path) -> Generator[StepData]:
    """The trace lasts from the request for one step's data to the request for the next, so it has the update too."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Thousands of episodes' calls would drown the devices' work.
    for _ in range(skipped):
        yield next(batches)
    with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
        yield (data := next(batches))
    say(f"Step {data.step} is traced in {folder / 'plugins' / 'profile'}.")
    yield from batches
