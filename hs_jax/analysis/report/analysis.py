"""What one evaluation's scores say, and how two evaluations differ."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from hs_jax.analysis.report.attribution import Design, Effects, interactions, main_effects
from hs_jax.analysis.report.harnesses import FAMILIAR, HELD_OUT, UNPERTURBED, WHITE_BOX, parts_of, suffix
from hs_jax.analysis.report.pairing import Pair
from hs_jax.analysis.report.runs import Evaluation, positions, suite_of
from hs_jax.analysis.statistics import ROUNDING, Cells, Estimate, distance_sum, joint_means, mean_of_known, mean_score
from hs_jax.core.design.space import Levels, in_order

Figures = Mapping[str, Estimate | None]
_Differences = tuple[str, str, Float[np.ndarray, "tasks"]]  # A setting, its reference, and the first less the second.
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
    suites: Figures
    settings: Figures
    categories: Figures
    effects: Figures
    better: int  # Tasks.
    worse: int
    notes: Sequence[str]


def analyse(evaluation: Evaluation) -> Analysis:
    cells, settings = evaluation.cells, evaluation.settings
    suites = positions(map(suite_of, evaluation.tasks))
    columns, letters, design = _design(evaluation.harnesses)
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
        categories=_by_group(cells, map(evaluation.category_of, evaluation.tasks)),
        gaps=_gaps(evaluation),
        effects=_named(main_effects(cells[:, columns], design), letters),
        interactions=_named(interactions(cells[:, columns], design), letters),
        fitted=[evaluation.harnesses[column] for column in columns],
        consistency=_consistency(evaluation),
    )


def compare(pair: Pair) -> Comparison:
    evaluation, reference, notes, left_out = pair
    change = evaluation.less(reference)
    change[[task in left_out for task in evaluation.tasks]] = np.nan
    by_task = mean_of_known(change, axis=1)
    columns, letters, design = _design(evaluation.harnesses)
    return Comparison(
        evaluation,
        reference,
        overall=mean_score(change),
        suites=_by_group(change, map(suite_of, evaluation.tasks)),
        settings=_by_setting(change, evaluation),
        categories=_by_group(change, map(evaluation.category_of, evaluation.tasks)),
        effects=_named(main_effects(change[:, columns], design), letters),
        better=int(np.sum(by_task > ROUNDING)),
        worse=int(np.sum(by_task < -ROUNDING)),
        notes=notes,
    )


def _by_setting(cells: Cells, evaluation: Evaluation) -> Figures:
    return {name: mean_score(cells[:, columns]) for name, columns in evaluation.settings.items()}


def _by_group(cells: Cells, groups: Iterable[str]) -> Figures:
    """`groups` names one for each task."""
    return {name: mean_score(cells[rows]) for name, rows in sorted(positions(groups).items())}


def _design(harnesses: Sequence[str]) -> tuple[list[int], list[str], Design]:
    """The columns to regress, their components and their levels: the most codes that are perturbed alike, or not."""
    groups: dict[tuple[str, ...], dict[int, Levels]] = defaultdict(dict)
    for column, (_, levels, perturbations) in enumerate(map(parts_of, harnesses)):
        if levels:
            groups[perturbations][column] = levels
    largest = max((groups[key] for key in sorted(groups)), key=len, default={})
    letters = in_order(letter for levels in largest.values() for letter in levels)
    rows = [[levels.get(letter, 0) for letter in letters] for levels in largest.values()]
    return list(largest), letters, np.array(rows, int).reshape(-1, len(letters))


def _named(effects: Effects, letters: Sequence[str]) -> Figures:
    return {" ".join(f"{letters[c]}{level}" for c, level in term): estimate for term, estimate in effects.items()}


def _gaps(evaluation: Evaluation) -> list[Gap]:
    pairs = [*_against_the_most_familiar(evaluation), *_against_the_least_perturbed(evaluation)]
    estimates = joint_means(np.column_stack([by_task for _, _, by_task in pairs])) if pairs else []
    return [Gap(name, reference, estimate) for (name, reference, _), estimate in zip(pairs, estimates, strict=True)]


def _against_the_most_familiar(evaluation: Evaluation) -> Iterator[_Differences]:
    scores = {
        name: mean_of_known(evaluation.cells[:, columns], axis=1)
        for name, columns in evaluation.settings.items()
        if not parts_of(evaluation.harnesses[columns[0]]).perturbations
    }
    preferred = FAMILIAR, *evaluation.trained_under, HELD_OUT, WHITE_BOX, *scores
    reference = next((name for name in preferred if name in scores), "")
    return ((name, reference, scores[name] - scores[reference]) for name in scores if name != reference)


def _against_the_least_perturbed(evaluation: Evaluation) -> Iterator[_Differences]:
    """Code by code. In `base+renamed+transfer`, the reference is `base+renamed`."""
    parts = list(map(parts_of, evaluation.harnesses))
    for name, columns in evaluation.settings.items():
        codes, own = [parts[column].code for column in columns], set(parts[columns[0]].perturbations)
        if own:
            milder = [words for code, _, words in parts if code in codes and set(words) < own]
            reference = suffix(min(milder, key=len, default=()))
            others = evaluation.cells_of(evaluation.tasks, [code + reference for code in codes])
            yield name, reference or UNPERTURBED, mean_of_known(evaluation.cells[:, columns] - others, axis=1)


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
