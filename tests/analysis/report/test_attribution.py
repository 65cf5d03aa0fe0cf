import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hs_jax.analysis.report.attribution import interactions, main_effects
from hs_jax.analysis.statistics import MIN_TASKS, distance_sum, joint_means
from hs_jax.core.design.sets import SETS
from hs_jax.core.design.space import levels_of

HELD_OUT, ALL = (np.array([[*levels_of(code).values()] for code in SETS[name]]) for name in ("heldout18", "all243"))
UNEQUAL = np.array(list(itertools.product(range(2), range(4), range(3))))


def flagged(effects):
    return {term for term, estimate in effects.items() if estimate and estimate.is_clear}


def long_form(cells, design, terms):
    """A row for each score, with a column for each term and each task."""
    tasks, harnesses = np.nonzero(~np.isnan(cells))
    columns = [[all(design[h, c] == level for c, level in term) for term in terms] for h in harnesses]
    return np.hstack([columns, np.eye(len(cells))[tasks]]), cells[tasks, harnesses], tasks


def noisy(design, tasks, seed, missing=0.2):
    random = np.random.default_rng(seed)
    cells = random.random((tasks, len(design))) + random.random((tasks, 1))
    return np.where(random.random(cells.shape) < missing, np.nan, cells)


@pytest.mark.parametrize("design", [HELD_OUT, UNEQUAL], ids=["heldout18", "2x4x3"])
def test_effects_are_those_of_least_squares_with_a_baseline_for_each_task(design):
    cells = noisy(design, 15, seed=0)
    effects = main_effects(cells, design)
    assert len(effects) == design.max(axis=0).sum()
    expected = np.linalg.lstsq(*long_form(cells, design, effects)[:2])[0][: len(effects)]
    np.testing.assert_allclose([estimate.value for estimate in effects.values()], expected, atol=1e-10)


def test_intervals_are_one_multiple_of_the_clustered_errors_of_statsmodels():
    from scipy import stats
    from statsmodels.regression.linear_model import OLS

    cells = noisy(HELD_OUT, 60, seed=1)
    effects = main_effects(cells, HELD_OUT)
    columns, scores, tasks = long_form(cells, HELD_OUT, effects)
    fit = OLS(scores, columns).fit(cov_type="cluster", cov_kwds={"groups": tasks, "use_correction": False})
    np.testing.assert_allclose([estimate.value for estimate in effects.values()], fit.params[:10], atol=1e-10)
    errors = fit.bse[:10] * np.sqrt(60 / 59)
    multiples = [(estimate.high - estimate.low) / 2 for estimate in effects.values()] / errors
    np.testing.assert_allclose(multiples, multiples[0])
    assert stats.t.ppf(1 - 0.025 / 4, 59) < multiples[0] < stats.t.ppf(1 - 0.025 / 12, 59)  # Near Bonferroni's.


def simulate(seed, tasks, loss, missing):
    """Pass or fail, on tasks that differ in difficulty and in how each level suits them."""
    random = np.random.default_rng(seed)
    component, level = int(random.integers(5)), int(random.integers(1, 3))
    quirks = random.normal(0, 0.04, (tasks, 5, 3))[:, range(5), HELD_OUT].sum(axis=-1)
    chance = random.uniform(0.35, 0.85, (tasks, 1)) + quirks - loss * (HELD_OUT[:, component] == level)
    cells = np.where(random.random(chance.shape) < missing, np.nan, random.random(chance.shape) < chance)
    return flagged(main_effects(cells, HELD_OUT)), ((component, level),)


@pytest.mark.parametrize("missing", [0, 0.15])
def test_the_planted_level_alone_is_flagged_in_nine_of_ten_simulations(missing):
    outcomes = [simulate(seed, tasks=100, loss=0.2, missing=missing) for seed in range(200)]
    assert sum(found == {planted} for found, planted in outcomes) >= 180


@pytest.mark.parametrize("tasks", [MIN_TASKS, 48])
def test_with_nothing_planted_about_one_simulation_in_twenty_flags_anything(tasks):
    assert 10 <= sum(bool(simulate(seed, tasks, loss=0, missing=0.1)[0]) for seed in range(400)) <= 32


@pytest.mark.parametrize("tasks", [24, 48])
def test_nine_gaps_of_pure_chance_are_flagged_in_about_one_run_in_twenty(tasks):
    def flags_any(random):
        passed = (random.random((tasks, 10)) < random.beta(0.7, 0.7, (tasks, 1))).astype(float)
        return any(gap.is_clear for gap in joint_means(passed[:, 1:] - passed[:, :1]))

    assert 10 <= sum(flags_any(np.random.default_rng(seed)) for seed in range(400)) <= 32


def test_one_gap_has_students_interval_on_the_tasks_that_it_has():
    from scipy import stats

    differences = np.random.default_rng(0).normal(0.1, 0.3, (40, 3))
    differences[30:, 0] = differences[3:, 1] = differences[:, 2] = np.nan
    gap, few, none = joint_means(differences)
    assert (gap.low, gap.high) == pytest.approx(
        stats.ttest_1samp(differences[:30, 0], 0).confidence_interval(), abs=0.005
    )
    assert (gap.tasks, few.tasks, few.low, none) == (30, 3, None, None)


def test_plain_means_would_blame_levels_that_the_regression_clears():
    cells = np.tile(HELD_OUT[:, 1] != 2, (10, 1)).astype(float)
    means = np.array([[cells[:, column == level].mean() for level in range(3)] for column in HELD_OUT.T])
    assert np.ptp(np.delete(means, 1, axis=0), axis=1).max() > 0.15
    assert flagged(main_effects(cells, HELD_OUT)) == {((1, 2),)}


def test_hard_tasks_that_are_missing_under_a_level_do_not_flatter_it():
    cells = np.repeat([[0.0], [1.0]], 10, axis=0) * np.ones(18)
    cells[:10, HELD_OUT[:, 3] == 2] = np.nan
    effects = main_effects(cells, HELD_OUT)
    assert [estimate.value for estimate in effects.values()] == pytest.approx([0] * 10)
    assert (effects[((3, 2),)].tasks, effects[((3, 1),)].tasks) == (10, 20)


def test_interactions_are_given_only_where_the_harnesses_identify_them():
    assert list(interactions(noisy(HELD_OUT, 20, seed=2), HELD_OUT).values()) == [None] * 40
    cells = noisy(ALL, 20, seed=2) - 0.5 * ((ALL[:, 1] == 2) & (ALL[:, 3] == 1))
    pairs = interactions(cells, ALL)
    assert flagged(pairs) == {((1, 2), (3, 1))}
    expected = np.linalg.lstsq(*long_form(cells, ALL, [*pairs, *main_effects(cells, ALL)])[:2])[0][:40]
    np.testing.assert_allclose([estimate.value for estimate in pairs.values()], expected, atol=1e-10)


@given(st.lists(st.sampled_from(range(len(UNEQUAL))), min_size=2, max_size=8, unique=True))
def test_a_level_is_identified_exactly_if_leaving_it_out_lowers_the_rank(rows):
    design, cells = UNEQUAL[rows], noisy(rows, 3, seed=3, missing=0)
    effects = main_effects(cells, design)
    columns, rank = long_form(cells, design, effects)[0], np.linalg.matrix_rank
    for index, estimate in enumerate(effects.values()):
        assert (estimate is not None) == (rank(np.delete(columns, index, axis=1)) < rank(columns))


def test_too_few_tasks_give_a_value_but_no_interval():
    cells = np.tile(HELD_OUT[:, 1] != 2, (MIN_TASKS - 1, 1)).astype(float)
    assert main_effects(cells, HELD_OUT)[((1, 2),)] == (pytest.approx(-1), None, None, MIN_TASKS - 1)


@given(st.lists(st.floats(0, 1), max_size=12))
def test_distances_are_summed_over_all_pairs(scores):
    distances = [abs(a - b) for a, b in itertools.combinations(scores, 2)]
    assert distance_sum(scores) == (pytest.approx(sum(distances), abs=1e-9), len(distances))
