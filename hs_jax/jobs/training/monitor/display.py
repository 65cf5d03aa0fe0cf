"""What a run shows in the terminal: a line for each step, and a bar with the reward and the time left."""

import datetime
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from rich.progress import TextColumn

from hs_jax.core.terminal import progress_bar, say


class Display:
    def __init__(self, trained_steps: int, total_steps: int) -> None:
        self._bar = progress_bar("step", TextColumn("{task.fields[outlook]}  {task.description}"))
        self._task = self._bar.add_task("", total=total_steps, completed=trained_steps, outlook="")
        self._total_steps = total_steps
        self._durations: list[float] = []
        self._bar.start()

    def activity(self, text: str) -> None:
        self._bar.update(self._task, description=text)

    def step_done(self, row: Mapping[str, Any]) -> None:
        self._durations = [*self._durations[-10:], sum(row["seconds"].values())]
        # The first step compiles, so it is left out of the estimate as soon as there is another.
        seconds_left = fmean(self._durations[1:] or self._durations) * (self._total_steps - row["step"])
        left = f"{datetime.timedelta(seconds=round(seconds_left))} left"
        sampled = "episodes" in row
        score = f"reward {_figure(row['reward_mean'], '.3f')}" if sampled else f"loss {row['loss']:.4f}"
        gap = f"  gap {_figure(row['logprob_gap_max'], '.1e')}" if sampled else ""
        if "explained_variance" in row:
            gap += f"  explained variance {_figure(row['explained_variance'], '.2f')}"
        self._bar.update(self._task, completed=row["step"], outlook=f"{score}  {left}", description="")
        say(
            f"step {row['step']}/{self._total_steps}  {score}  gradient {_figure(row['gradient_norm'], '.3g')}{gap}  "
            f"{self._durations[-1]:.1f} s  {left}"
        )

    def close(self) -> None:
        self._bar.stop()


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
