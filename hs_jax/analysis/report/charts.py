"""The geometry of the charts. Positions are percentages, so that they fit any width while text keeps its size."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from hs_jax.analysis.breakdown import commonest
from hs_jax.analysis.columns import one_line
from hs_jax.analysis.report.runs import Run
from hs_jax.analysis.statistics import Estimate, mean_score

_MOST_POINTS, _MOST_COLUMNS = 150, 10
_CURVES = {  # A title, and what the values are multiplied by.
    "reward_mean": ("Training reward", 100),
    "eval": ("Evaluation score", 100),
    "loss": ("Loss", 1),
    "entropy": ("Entropy", 1),
    "gradient_norm": ("Gradient norm", 1),
    "turns_mean": ("Turns per episode", 1),
    "kl": ("KL to the reference", 1),
    "explained_variance": ("Critic's explained variance", 1),
    "logprob_gap_mean": ("Sampler-trainer gap", 1),
}


class Axis(NamedTuple):
    ticks: list[float]

    @classmethod
    def spanning(cls, values: Iterable[float], least_step: float = 0) -> "Axis":
        """Round ticks, three to six of them."""
        low, high = min(values := list(values)), max(values)
        rough = max((high - low if high - low > 1e-4 * abs(high) else abs(high)) / 4, least_step) or 0.25
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 2.5, 5, 10) if unit * factor >= rough * (1 - 1e-9))
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls([step * index for index in range(first, max(last, first + 1) + 1)])

    def at(self, value: float) -> float:
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


def axis_for(estimates: Iterable[Estimate | None]) -> Axis:
    """It includes zero."""
    return Axis.spanning([0, *(x for one in estimates if one for x in one.value_and_bounds)], least_step=0.01)


def shades_for(rows: Iterable[Sequence[float | None]]) -> Axis:
    """Over the range of a heat map, but at least 30 points, so that small differences look small."""
    known = [value for row in rows for value in row if value is not None] or [0]
    low, high = min(known), max(known)
    spare = max(0.3 - (high - low), 0)
    below = spare * min(max((low + high) / 2, 0), 1)  # All zeros stay pale, and all ones deep.
    return Axis([low - below, high + spare - below])


class Point(NamedTuple):
    step: float
    tokens: float
    value: float
    bounds: tuple[float, ...] = ()


class Curve(NamedTuple):
    title: str
    lines: Mapping[int, Sequence[Point]]  # By the place of a run in the report, or of an arm in its run.
    axes: Mapping[str, Axis]  # By the field of a point.


def curves(runs: Sequence[Run]) -> list[Curve]:
    found = []
    for key, (title, scale) in _CURVES.items():
        lines = {i: line for i, run in enumerate(runs) if run.is_training and (line := _line(run, key, scale))}
        found += _curve(title, lines)
    return found


def breakdown_curves(runs: Sequence[Run]) -> tuple[list[Curve], int]:
    """Sub-scores, and for a mix each task set's reward, for the names in most steps. Also how many are left out."""
    is_mix = len({name for run in runs for row in run.metrics for name in row.get("task_sets") or ()}) > 1
    found, left_out, tokens = [], 0, list(map(_tokens_by_step, runs))
    for read in (_scores_in, _rewards_of_sets, _scores_of_sets) if is_mix else (_scores_in,):
        steps = [{row["step"]: read(row) for row in run.metrics} for run in runs]
        titles, more = commonest([Counter(title for own in steps for values in own.values() for title in values)])
        left_out += more
        for title in titles:
            series = ({step: values.get(title) for step, values in own.items()} for own in steps)
            lines = {i: line for i, values in enumerate(series) if (line := _points(values, tokens[i], 100))}
            found += _curve(one_line(title), lines)
    return found, left_out


def _scores_in(row: Mapping[str, Any]) -> dict[str, Any]:
    return row.get("scores") or {}


def _rewards_of_sets(row: Mapping[str, Any]) -> dict[str, Any]:
    return {f"Reward on {name}": own.get("reward_mean") for name, own in (row.get("task_sets") or {}).items()}


def _scores_of_sets(row: Mapping[str, Any]) -> dict[str, Any]:
    """Only where sets share a name. Otherwise the overall curve is this one."""
    sets = {name: _scores_in(own) for name, own in (row.get("task_sets") or {}).items()}
    sets_with = Counter(score for own in sets.values() for score in own)
    return {f"{score} on {name}": own[score] for name, own in sets.items() for score in own if sets_with[score] > 1}


def bandit_curves(run: Run) -> tuple[list[str], list[Curve]]:
    """The arms, and a line for each in every curve. A signal has points only at the steps that played the arm."""
    rows = [row for row in run.metrics if row.get("arm_probabilities")]
    arms = list(rows[-1]["arm_probabilities"]) if rows else []
    chances = [{row["step"]: 100 * row["arm_probabilities"].get(arm, 0) for row in rows} for arm in arms]
    series = {"Probability of each arm, %": chances}
    for key in ("learnability", "transferability"):
        series[key.title()] = [{r["step"]: r.get(key) for r in rows if arm in r.get("harnesses", ())} for arm in arms]
    tokens = _tokens_by_step(run)
    lines = {title: {i: _points(values, tokens) for i, values in enumerate(by_arm)} for title, by_arm in series.items()}
    return arms, [curve for title in lines for curve in _curve(title, lines[title])]


def _curve(title: str, lines: Mapping[int, Sequence[Point]]) -> list[Curve]:
    """None without points."""
    if not (points := [point for line in lines.values() for point in line]):
        return []
    axes = {x: Axis.spanning([0, *(getattr(p, x) for p in points)], 1) for x in ("step", "tokens")}
    axes["value"] = Axis.spanning(y for point in points for y in (point.value, *point.bounds))
    return [Curve(title, lines, axes)]


def _tokens_by_step(run: Run) -> dict[int, float]:
    totals = itertools.accumulate(row.get("tokens_trained") or 0 for row in run.metrics)
    return {0: 0} | dict(zip((row["step"] for row in run.metrics), totals, strict=True))


def _line(run: Run, key: str, scale: float) -> list[Point]:
    tokens = _tokens_by_step(run)
    if key == "eval":
        scores = {one.step: mean_score(one.cells) for one in run.evaluations if one.step in tokens}
        scaled = {step: [scale * x for x in score.value_and_bounds] for step, score in scores.items() if score}
        return [Point(step, tokens[step], value, tuple(bounds)) for step, (value, *bounds) in scaled.items()]
    return _points({row["step"]: row.get(key) for row in run.metrics}, tokens, scale)


def _points(values: Mapping[int, Any], tokens: Mapping[int, float], scale: float = 1) -> list[Point]:
    points = [(step, tokens[step], scale * value) for step, value in values.items() if _is_number(value)]
    parts = np.array_split(np.array(points), min(len(points), _MOST_POINTS)) if points else []
    return [Point(*part.mean(axis=0).tolist()) for part in parts]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def rewards_by_harness(run: Run) -> tuple[list[str], dict[str, list[float | None]]]:
    """The names of stretches of steps, and each harness's mean training reward in them."""
    rows = [row for row in run.metrics if row.get("harnesses")]
    width = math.ceil(len(rows) / _MOST_COLUMNS) or 1
    stretches = [rows[start : start + width] for start in range(0, len(rows), width)]
    rewards: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in stretches])
    for column, stretch in enumerate(stretches):
        for name, own in (item for row in stretch for item in row["harnesses"].items()):
            rewards[name][column] += [own["reward_mean"]] * (own["episodes"] - own["episodes_failed"])
    names = ["\N{EN DASH}".join(dict.fromkeys(str(row["step"]) for row in (s[0], s[-1]))) for s in stretches]
    return names, {name: [fmean(cell) if cell else None for cell in rewards[name]] for name in sorted(rewards)}
