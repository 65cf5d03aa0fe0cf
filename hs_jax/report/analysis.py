"""What one evaluation's scores say, and how two evaluations differ."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hs_jax.design.space import COMPONENTS, Levels
from hs_jax.evaluation.statistics import Cells, mean_of_known
from hs_jax.report.attribution import Effects, interactions, main_effects
from hs_jax.report.estimates import ROUNDING, Estimate, difference, distance_sum, mean_score
from hs_jax.report.harnesses import FAMILIAR, HELD_OUT, WHITE_BOX, split_name
from hs_jax.report.runs import Evaluation, Run, positions, suite_of

Figures = Mapping[str, Estimate | None]
_UNEVEN_TASKS = 8


class Gap(NamedTuple):
    setting: str
    reference: str
    estimate: Estimate | None


@dataclass(frozen=True)
class Consistency:
    """Distances are the mean of |a - b| between two episodes of one task."""

    across_harnesses: float
    across_runs: float | None  # Under one harness: what sampling alone does.
    tasks: Mapping[str, float]  # The distance across harnesses for each task, the largest first.

    @property
    def uneven(self) -> list[str]:
        return [task for task, distance in self.tasks.items() if distance > ROUNDING]

    @property
    def most_uneven(self) -> list[str]:
        return self.uneven[:_UNEVEN_TASKS]


@dataclass(frozen=True)
class Analysis:
    evaluation: Evaluation
    overall: Estimate | None
    suites: Mapping[tuple[str, str], Estimate | None]  # By suite and setting.
    harnesses: Figures
    settings: Figures
    categories: Figures
    gaps: Sequence[Gap]
    effects: Figures  # By names such as T2.
    interactions: Figures  # By names such as "T2 C1".
    fitted: Sequence[str]  # The harnesses of the regression.
    consistency: Consistency | None


@dataclass(frozen=True)
class Comparison:
    """`evaluation` less `reference`, on the tasks and harnesses that both have scores for."""

    evaluation: Evaluation
    reference: Evaluation
    overall: Estimate | None
    settings: Figures
    categories: Figures
    effects: Figures
    better: int  # Tasks.
    worse: int


def analyse(evaluation: Evaluation) -> Analysis:
    cells, settings = evaluation.cells, evaluation.settings
    suites = positions(map(suite_of, evaluation.tasks))
    columns, design = _design(evaluation.harnesses)
    return Analysis(
        evaluation,
        overall=mean_score(cells),
        suites={
            (suite, setting): mean_score(cells[np.ix_(rows, among)])
            for suite, rows in suites.items()
            for setting, among in settings.items()
        },
        harnesses={name: mean_score(cells[:, [column]]) for column, name in enumerate(evaluation.harnesses)},
        settings=_by_setting(cells, evaluation),
        categories=_by_category(cells, evaluation),
        gaps=list(_gaps(evaluation)),
        effects=_named(main_effects(cells[:, columns], design)),
        interactions=_named(interactions(cells[:, columns], design)),
        fitted=[evaluation.harnesses[column] for column in columns],
        consistency=_consistency(evaluation),
    )


def comparisons(runs: Sequence[Run]) -> list[Comparison]:
    """Each run's end against its start, and against the end of the first run."""
    lasts = [run.evaluations[-1] for run in runs if run.evaluations]
    pairs = [(run.ends[1], run.ends[0]) for run in runs if len(run.ends) == 2]
    return [compare(*pair) for pair in [*pairs, *((last, lasts[0]) for last in lasts[1:])]]


def compare(evaluation: Evaluation, reference: Evaluation) -> Comparison:
    change = evaluation.cells - reference.cells_of(evaluation.tasks, evaluation.harnesses)
    by_task = mean_of_known(change, axis=1)
    columns, design = _design(evaluation.harnesses)
    return Comparison(
        evaluation,
        reference,
        overall=mean_score(change),
        settings=_by_setting(change, evaluation),
        categories=_by_category(change, evaluation),
        effects=_named(main_effects(change[:, columns], design)),
        better=int(np.sum(by_task > ROUNDING)),
        worse=int(np.sum(by_task < -ROUNDING)),
    )


def _by_setting(cells: Cells, evaluation: Evaluation) -> Figures:
    return {name: mean_score(cells[:, columns]) for name, columns in evaluation.settings.items()}


def _by_category(cells: Cells, evaluation: Evaluation) -> Figures:
    categories = positions(map(evaluation.category_of, evaluation.tasks))
    return {name: mean_score(cells[categories[name]]) for name in sorted(categories)}


def _design(harnesses: Sequence[str]) -> tuple[list[int], np.ndarray]:
    """The columns to regress, and their levels: the most codes that are perturbed alike, or rather not at all."""
    groups: dict[str, dict[int, Levels]] = defaultdict(dict)
    for column, (_, levels, perturbations) in enumerate(map(split_name, harnesses)):
        if levels:
            groups[perturbations][column] = levels
    largest = max((groups[key] for key in sorted(groups)), key=len, default={})
    return list(largest), np.array(list(largest.values()), int).reshape(-1, len(COMPONENTS))


def _named(effects: Effects) -> Figures:
    return {" ".join(f"{COMPONENTS[c]}{level}" for c, level in term): estimate for term, estimate in effects.items()}


def _gaps(evaluation: Evaluation) -> Iterator[Gap]:
    """Settings against the most familiar one, and each perturbed harness against its unperturbed self."""
    cells, settings, harnesses = evaluation.cells, evaluation.settings, evaluation.harnesses
    perturbed = [name for name, columns in settings.items() if split_name(harnesses[columns[0]])[2]]
    trained = [name for name in settings if name in evaluation.trained_under]  # Agents.
    reference = next((name for name in (FAMILIAR, *trained, HELD_OUT, WHITE_BOX) if name in settings), None)
    for name, columns in settings.items():
        if name in perturbed:
            plain = evaluation.cells_of(evaluation.tasks, [split_name(harnesses[column])[0] for column in columns])
            yield Gap(name, "unperturbed", mean_score(cells[:, columns] - plain))
        elif reference not in (None, name):
            yield Gap(name, str(reference), difference(cells[:, columns], cells[:, settings[str(reference)]]))


def _consistency(evaluation: Evaluation) -> Consistency | None:
    by_task = defaultdict(list)
    for (task, _), rewards in evaluation.rewards.items():
        by_task[task].append(rewards)
    across, within = {}, []
    for task, cells in sorted(by_task.items()):
        total, pairs = distance_sum([reward for rewards in cells for reward in rewards])
        own_total, own_pairs = map(sum, zip(*map(distance_sum, cells), strict=True))
        if pairs > own_pairs:
            across[task] = (total - own_total) / (pairs - own_pairs)
        if own_pairs:
            within.append(own_total / own_pairs)
    if not across:
        return None
    ranked = dict(sorted(across.items(), key=lambda item: -item[1]))
    return Consistency(float(np.mean(list(across.values()))), float(np.mean(within)) if within else None, ranked)
