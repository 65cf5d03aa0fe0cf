import itertools

import numpy as np
import pytest
import scipy.stats

from hs_jax.analysis.statistics import pass_rates
from hs_jax.analysis.summary import Scores, change_between, summarise
from hs_jax.jobs.evaluation.tables import summary_table
from hs_jax.workdir.results import Cell, Result

NONE = np.nan


def scores_of(grid):
    grid = np.array(grid, float)
    results = {
        Cell(f"t{t}", f"h{h}", run): Result(
            f"t{t}", f"h{h}", run, *(("engine_error", None) if np.isnan(r) else ("completed", r))
        )
        for (t, h, run), r in np.ndenumerate(grid)
    }
    return Scores([f"t{n}" for n in range(len(grid))], [f"h{n}" for n in range(grid.shape[1])], grid.shape[2], results)


@pytest.mark.parametrize("k", [1, 2, 3, 5])
def test_the_estimators_equal_a_count_over_all_subsets_of_runs(k):
    for passes in range(6):
        runs = [1.0] * passes + [0.9] * (5 - passes)
        subsets = np.array(list(itertools.combinations(runs, k))) == 1
        found = pass_rates(np.array([[[*runs, NONE]]]), k, 1.0)
        assert np.ravel(found) == pytest.approx([subsets.any(1).mean(), subsets.all(1).mean()])


def test_a_worked_example_with_a_failure():
    summary = summarise(scores_of([[[1, 1], [0.5, 0]], [[1, 0], [1, NONE]]]), 1.0)
    assert [figures["pass_at_1"]["value"] for figures in summary["harnesses"].values()] == [0.75, 0.625]
    assert (summary["pass_at_1"]["value"], summary["worst_harness"]) == (0.6875, "h1")
    assert (summary["pass_at_k"]["2"]["value"], summary["pass_hat_k"]["2"]["value"]) == (0.5, 0.25)
    assert (summary["failures"], summary["statuses"]) == ({"engine_error": 1}, {"completed": 7})
    assert "Not scored: 1 engine_error" in summary_table(summary)


def test_a_harness_without_scores_is_null_and_not_the_worst():
    summary = summarise(scores_of([[[1], [NONE]]]), 1.0)
    assert (summary["harnesses"]["h1"]["pass_at_1"]["value"], summary["worst_harness"]) == (None, "h0")
    assert summary["pass_at_1"] == {"value": 1.0, "interval": None}, "one task gives no interval"


def test_the_interval_is_scipys_bootstrap_over_tasks():
    random = np.random.default_rng(0)
    grid = random.random((60, 4, 3)) < random.beta(0.3, 0.3, size=(60, 1, 1))
    expected = scipy.stats.bootstrap((grid.mean((1, 2)),), np.mean, method="percentile", rng=0).confidence_interval
    assert summarise(scores_of(grid), 1.0)["pass_at_1"]["interval"] == pytest.approx(tuple(expected), abs=0.01)


def test_a_change_is_paired_by_task():
    before = np.random.default_rng(0).random((20, 2, 1))
    change = change_between(scores_of(before), scores_of(before + 0.1))
    assert [change["value"], *change["interval"]] == pytest.approx([0.1] * 3)
