"""What a run shows in the terminal: a line for each step, and a bar with the reward and the time left."""

import datetime
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from rich.progress import TextColumn

from hs_jax.core.terminal import progress_bar, say
from hs_jax.jobs.training.monitor.metrics import MAX_SCORES

_FEW_SCORES, _SCORE_CHARS = 4, 80  # More would not fit in the line.


class Display:
    def __init__(self, trained_steps: int, total_steps: int) -> None:
        self._bar = progress_bar("step", TextColumn("{task.fields[outlook]}  {task.description}"))
        self._task = self._bar.add_task("", total=total_steps, completed=trained_steps, outlook="")
        self._total_steps = total_steps
        self._durations: list[float] = []
        self._told_of_scores = False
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
        self._bar.update(self._task, completed=row["step"], outlook=f"{score}  {left}", description="")
        say(
            f"step {row['step']}/{self._total_steps}  {score}{_sub_scores(row)}  {'  '.join(_measures(row))}  "
            f"{self._durations[-1]:.1f} s  {left}"
        )
        if row.get("scores_left_out") and not self._told_of_scores:
            self._told_of_scores = True
            say(
                f"The metrics leave out {row['scores_left_out']} sub-scores. They keep at most {MAX_SCORES} short "
                "names for each task set, those that its tasks share. The files in episodes/ have them all."
            )

    def close(self) -> None:
        self._bar.stop()


def _sub_scores(row: Mapping[str, Any]) -> str:
    scores = row.get("scores", {})
    text = ", ".join(f"{' '.join(name.split())} {mean:.2f}" for name, mean in scores.items())
    return f" ({text})" if 0 < len(scores) <= _FEW_SCORES and len(text) <= _SCORE_CHARS else ""


def _measures(row: Mapping[str, Any]) -> Iterator[str]:
    yield f"gradient {_figure(row['gradient_norm'], '.3g')}"
    if "episodes" in row:
        yield f"gap {_figure(row['logprob_gap_max'], '.1e')}"
    if "explained_variance" in row:
        yield f"explained variance {_figure(row['explained_variance'], '.2f')}"
    yield f"entropy {_figure(row['entropy'], '.3g')}"
    if "episodes" in row:
        yield f"length {row['tokens_sampled'] / row['episodes']:.0f}"
        yield f"cut off {_figure(row['truncated_fraction'], '.0%')}"


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
