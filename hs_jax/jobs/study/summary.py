"""From a study's workdirs to its figures. The seed is the unit: every interval is across seeds."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from hs_jax.analysis.report.harnesses import setting_of
from hs_jax.analysis.report.runs import Evaluation, positions, read_runs, suite_of
from hs_jax.analysis.statistics import across_seeds, as_json, mean_score
from hs_jax.core.files.formats import stamped
from hs_jax.jobs.study.progress import unplanned_differences
from hs_jax.jobs.study.protocol import Arm, Study, workdirs_of
from hs_jax.workdir.reader import StoredRun

SPENT = ("updates", "tokens", "seconds")

Seed = dict[str, Any]


def summarise_study(study: Study, root: str) -> dict[str, Any]:
    """Of every run that has been scored, whichever call ran it."""
    scored = {
        (name, seed): evaluation
        for name in study.arms
        for seed in study.seeds
        if (evaluation := _evaluation_in(workdirs_of(root, name, seed)[1]))
    }
    seeds: dict[str, dict[int, Seed]] = {}
    for (name, seed), evaluation in scored.items():
        spent = _spent_in(workdirs_of(root, name, seed)[0])
        seeds.setdefault(name, {})[seed] = _scores(evaluation) | spent
    notes = _notes(scored)
    if keys := unplanned_differences(study, root):
        notes.append(f"The runs differ in {', '.join(keys)}, which no arm sets, so they may NOT COMPARE.")
    arms = {name: _arm(study.arms[name], own, seeds) for name, own in seeds.items()}
    return stamped("study", {"paper": study.paper, "arms": arms, "notes": notes})


def _arm(arm: Arm, seeds: Mapping[int, Seed], all_arms: Mapping[str, Mapping[int, Seed]]) -> dict[str, Any]:
    runs, other = seeds.values(), all_arms.get(arm.against, {})
    # A seed fixes the order of tasks and the evaluation's draws, so its runs make a pair.
    differences = [run["score"] - other[seed]["score"] for seed, run in seeds.items() if seed in other]
    cells = dict.fromkeys(cell for run in runs for cell in run["cells"])
    return {
        "score": as_json(across_seeds([run["score"] for run in runs])),
        "cells": {
            cell: as_json(across_seeds([run["cells"][cell] for run in runs if cell in run["cells"]])) for cell in cells
        },
        "against": arm.against,
        "difference": as_json(across_seeds(differences)) if differences else None,
        **{key: fmean(run[key] for run in runs) for key in SPENT},
        "paper": arm.paper,
        "seeds": seeds,
    }


def _evaluation_in(workdir: str) -> Evaluation | None:
    found = read_runs([workdir])[0].evaluations if StoredRun.at(workdir) else []
    return next((evaluation for evaluation in found if evaluation.is_finished and evaluation.scored), None)


def _scores(evaluation: Evaluation) -> Seed:
    """As in the paper's Table 1, each suite in each harness setting is a cell, and all cells count the same."""
    cells = {}
    for suite, rows in positions(map(suite_of, evaluation.tasks)).items():
        for setting, columns in positions(setting_of(name, ()) for name in evaluation.harnesses).items():
            if score := mean_score(evaluation.cells[rows][:, columns]):
                cells[f"{suite}, {setting}"] = score.value
    return {"score": fmean(cells.values()), "cells": cells}


def _spent_in(workdir: str) -> dict[str, float]:
    if not (run := StoredRun(workdir, damaged={})).exists():
        return dict.fromkeys(SPENT, 0)
    train, metrics = run.read_record().config["train"], run.read_metrics()
    updated = [row for row in metrics if row["gradient_norm"] is not None and not row["update_skipped"]]
    return {
        "updates": len(updated) * train["minibatches"] * train["epochs"],
        "tokens": sum(row["tokens_trained"] for row in metrics),
        "seconds": sum(sum(row["seconds"].values()) for row in metrics),
    }


def _notes(scored: Mapping[tuple[str, int], Evaluation]) -> list[str]:
    """What keeps the scores from meaning what they seem to."""
    notes = []
    for (arm, seed), one in scored.items():
        if seen := set(one.harnesses) & set(one.trained_under):
            notes.append(f"{arm} trained under {len(seen)} of the {len(one.harnesses)} harnesses that score it.")
        if failed := one.failures.total():
            notes.append(f"{arm}, seed {seed}: {failed} episode(s) have no score.")
        if one.notes.skipped:
            notes.append(f"{len(one.notes.skipped)} task(s) were skipped.")
        notes += [
            f"{name} did not follow its official protocol." for name, s in one.notes.suites.items() if s.deviations
        ]
    if len({(frozenset(one.tasks), frozenset(one.harnesses)) for one in scored.values()}) > 1:
        notes.append("The runs have scores on different tasks or harnesses, so they DO NOT COMPARE.")
    return list(dict.fromkeys(notes))
