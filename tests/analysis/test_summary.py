import itertools

import numpy as np
import pytest
import scipy.stats

from hs_jax.analysis.report.analysis import analyse
from hs_jax.analysis.report.runs import read_runs
from hs_jax.analysis.scores import Scores
from hs_jax.analysis.statistics import MIN_TASKS, as_json, mean_score
from hs_jax.analysis.summary import summarise
from hs_jax.jobs.evaluation.tables import summary_table
from hs_jax.workdir.layout import Result
from tests.support.workdirs import episode, write_evaluation, write_rows

NONE = np.nan


def results_of(grid):
    return [
        Result(f"t{t}", f"h{h}", run, *(("engine_error", None) if np.isnan(r) else ("completed", r)))
        for (t, h, run), r in np.ndenumerate(np.array(grid, float))
    ]


def summary_of(grid):
    tasks, harnesses, runs = np.shape(grid)
    return summarise(results_of(grid), [f"t{n}" for n in range(tasks)], [f"h{n}" for n in range(harnesses)], runs, 1.0)


@pytest.mark.parametrize("k", [1, 2, 3, 5])
def test_the_estimators_equal_a_count_over_all_subsets_of_runs(k):
    for passes in range(6):
        runs = [1.0] * passes + [0.9] * (5 - passes)
        subsets = np.array(list(itertools.combinations(runs, k))) == 1
        summary = summary_of([[[*runs, NONE]]])
        found = [summary[key][str(k)]["value"] for key in ("pass_at_k", "pass_hat_k")]
        assert found == pytest.approx([subsets.any(1).mean(), subsets.all(1).mean()])


def test_a_worked_example_with_a_failure():
    summary = summary_of([[[1, 1], [0.5, 0]], [[1, 0], [1, NONE]]])
    assert [figures["pass_at_1"]["value"] for figures in summary["harnesses"].values()] == [0.75, 0.625]
    assert (summary["pass_at_1"]["value"], summary["worst_harness"]) == (0.6875, "h1")
    assert (summary["pass_at_k"]["2"]["value"], summary["pass_hat_k"]["2"]["value"]) == (0.5, 0.25)
    assert (summary["failures"], summary["statuses"]) == ({"engine_error": 1}, {"completed": 7})
    assert "Not scored: 1 engine_error" in summary_table(summary)


def test_a_harness_without_scores_is_null_and_not_the_worst():
    summary = summary_of([[[1], [NONE]]])
    assert (summary["harnesses"]["h1"]["pass_at_1"]["value"], summary["worst_harness"]) == (None, "h0")
    assert summary["pass_at_1"] == {"value": 1.0, "interval": None}, "one task gives no interval"


def test_the_interval_is_scipys_bootstrap_over_tasks():
    random = np.random.default_rng(0)
    grid = random.random((60, 4, 3)) < random.beta(0.3, 0.3, size=(60, 1, 1))
    expected = scipy.stats.bootstrap((grid.mean((1, 2)),), np.mean, method="percentile", rng=0).confidence_interval
    assert summary_of(grid)["pass_at_1"]["interval"] == pytest.approx(tuple(expected), abs=0.01)


def test_a_change_is_paired_by_task():
    before = np.random.default_rng(0).random((20, 2, 1))
    change = mean_score(Scores(results_of(before + 0.1)).less(Scores(results_of(before))))
    assert change.value_and_bounds == pytest.approx([0.1] * 3)


@pytest.mark.parametrize("tasks", [2, MIN_TASKS - 1, MIN_TASKS, 30])
def test_the_summary_and_the_report_give_the_same_figures(tmp_path, tasks):
    """With failures, one task that never scored, and the episodes in any order."""
    random = np.random.default_rng(tasks)
    grid = random.random((tasks + 1, 3, 2))
    grid[random.random(grid.shape) < 0.2], grid[1] = NONE, NONE
    stored = [episode(one.task, one.harness, one.reward, one.run) for one in random.permutation(results_of(grid))]
    write_evaluation(tmp_path, stored)
    write_rows(tmp_path / "tasks.json", {"order": [f"t{n}" for n in range(len(grid))]})
    [run] = read_runs([str(tmp_path)])
    report, summary = analyse(run.evaluations[0]), summary_of(grid)
    assert summary["pass_at_1"] == as_json(report.overall)
    assert (summary["pass_at_1"]["interval"] is None) == (tasks < MIN_TASKS)
    for name, estimate in report.harnesses.items():
        assert summary["harnesses"][name]["pass_at_1"] == as_json(estimate)
