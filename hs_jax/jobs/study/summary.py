"""From the results of a study's runs to its figures.

Each figure has two intervals. The one across seeds takes the tasks as fixed, and the one over tasks takes the trained
models as fixed.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from statistics import fmean
from typing import Any

from hs_jax.analysis.report.runs import suite_of
from hs_jax.analysis.statistics import across_seeds, around, as_json, margin_over_tasks
from hs_jax.core.files.formats import stamped
from hs_jax.core.settings import split_list
from hs_jax.jobs.study.plan import DEMONSTRATIONS, HELD_OUT, START, evaluation_folders
from hs_jax.jobs.study.protocol import Arm, Study
from hs_jax.jobs.study.results import RunResult, Scored, Spent, find_result

SPENT = tuple(field.name for field in dataclasses.fields(Spent))

Results = Mapping[str, Mapping[int, RunResult]]  # By arm and seed.
Figure = tuple[float, Mapping[str, float]]  # Of one seed: the whole, and for each task.


def summarise_study(study: Study, root: str) -> dict[str, Any]:
    """Of every run that has been scored, whichever call or machine ran it."""
    results: dict[str, dict[int, RunResult]] = {}
    for name in study.arms:
        if found := {seed: result for seed in study.seeds if (result := find_result(study, root, name, seed))}:
            results[name] = found
    arms = {name: _arm(study, name, results) for name in results}
    notes = _notes(study, [result for own in results.values() for result in own.values()])
    return stamped("study", {"paper": study.paper, "arms": arms, "notes": notes})


def _arm(study: Study, name: str, results: Results) -> dict[str, Any]:
    arm, runs = study.arms[name], results[name]
    evaluations = {key: found for key in evaluation_folders(study) if (found := _evaluation(key, arm, name, results))}
    held_out, against = evaluations[HELD_OUT], next(iter(split_list(arm.against)), "")
    difference = held_out["differences"].get(against)
    seeds = {
        seed: {"score": one.score, "cells": one.cells, **dataclasses.asdict(runs[seed].spent)}
        for seed, one in _scored(results, name, HELD_OUT).items()
    }
    return {
        "score": {key: held_out["score"][key] for key in ("value", "interval")},
        "cells": held_out["cells"],
        "against": against,
        "difference": difference and {key: difference[key] for key in ("value", "interval")},
        **{key: fmean(getattr(run.spent, key) for run in runs.values()) for key in SPENT},
        "paper": arm.paper,
        "seeds": seeds,
        "evaluations": evaluations,
    }


def _evaluation(key: str, arm: Arm, name: str, results: Results) -> dict[str, Any] | None:
    if not (own := _scored(results, name, key)):
        return None
    differences = {}
    for other in split_list(arm.against):
        # A seed fixes the order of tasks and the evaluation's draws, so its runs make a pair.
        theirs = _scored(results, other, key)
        if pairs := {seed: _less(one, theirs[seed]) for seed, one in own.items() if seed in theirs}:
            differences[other] = _estimates(pairs)
    runs = own.values()
    cells = dict.fromkeys(cell for run in runs for cell in run.cells)
    return {
        "score": _estimates({seed: (one.score, one.tasks) for seed, one in own.items()}),
        "cells": {c: as_json(across_seeds([run.cells[c] for run in runs if c in run.cells])) for c in cells},
        "differences": differences,
    }


def _scored(results: Results, arm: str, key: str) -> dict[int, Scored]:
    return {seed: run.evaluations[key] for seed, run in results.get(arm, {}).items() if key in run.evaluations}


def _less(one: Scored, other: Scored) -> Figure:
    return one.score - other.score, {
        task: x - other.tasks[task] for task, x in one.tasks.items() if task in other.tasks
    }


def _estimates(seeds: Mapping[int, Figure]) -> dict[str, Any]:
    return {
        **as_json(across_seeds([value for value, _ in seeds.values()])),
        "over_tasks": _over_tasks(seeds.values()),
        "seeds": {seed: {"value": one[0], "over_tasks": _over_tasks([one])} for seed, one in seeds.items()},
    }


def _over_tasks(seeds: Collection[Figure]) -> list[float] | None:
    """A task counts once, with its mean over the seeds."""
    suites = defaultdict(list)
    for task in dict.fromkeys(task for _, tasks in seeds for task in tasks):
        suites[suite_of(task)].append(fmean(tasks[task] for _, tasks in seeds if task in tasks))
    value, margin = fmean(value for value, _ in seeds), margin_over_tasks(list(suites.values()))
    return as_json(around(value, margin, sum(map(len, suites.values()))))["interval"]


def _notes(study: Study, results: Collection[RunResult]) -> list[str]:
    """What keeps the scores from meaning what they seem to."""
    notes = [note for result in results for note in result.notes]
    for key in evaluation_folders(study):
        scored = [result.evaluations[key] for result in results if key in result.evaluations]
        if len({(frozenset(one.tasks), frozenset(one.harnesses)) for one in scored}) > 1:
            notes.append("The runs have scores on different tasks or harnesses, so they DO NOT COMPARE.")
    if keys := sorted(set(_unplanned_differences(study, results))):
        notes.append(f"The runs differ in {', '.join(keys)}, which no arm sets, so they may NOT COMPARE.")
    if (starts := len({result.start for result in results})) > 1:
        notes.append(f"The start was trained {starts} times. To share one, copy {START}/ to each machine.")
    if len(dtypes := {dtype for result in results for dtype in result.dtypes}) > 1:
        notes.append(f"The runs computed in {' and '.join(sorted(dtypes))}. Set model.dtype to choose one.")
    return list(dict.fromkeys(notes))


def _unplanned_differences(study: Study, results: Collection[RunResult]) -> Iterator[str]:
    """The keys in which runs of one config differ although no arm sets them, as after calls with different flags."""
    firsts: dict[tuple[str, str, str], Mapping[str, Any]] = {}
    planned = {"seed", *(key for arm in study.arms.values() for key in arm.overrides)}
    for result in results:
        arm = study.arms[result.arm]
        for part, values in result.protocol.items():
            # Each arm may record its own demonstrations, and each evaluation loads its own model.
            if part == DEMONSTRATIONS:
                group, own = result.arm, set(arm.demonstrations or ())
            else:
                group, own = values["command"], {"model.path", "model.step"} if values["command"] == "eval" else set()
            first = firsts.setdefault((arm.config, part, group), values)
            yield from (key for key in (values.keys() & first.keys()) - planned - own if values[key] != first[key])
