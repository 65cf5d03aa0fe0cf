"""The stated exposure, against the scheduler itself."""

import itertools
import json
from collections import Counter
from types import SimpleNamespace

import grain
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from hs_jax.cli.design import describe_design
from hs_jax.core.design.neighbours import distances_of, exposure
from hs_jax.core.design.sets import SETS, parse_set
from hs_jax.core.design.space import hamming
from hs_jax.core.settings import ScheduleSettings, Settings
from hs_jax.learning.schedule.assignment import nearest_harnesses, repeats_of
from hs_jax.learning.schedule.pipeline import RepeatingScheduler

NAMES = st.from_regex(r"S[01]T0O[03]C[01]W0(A[01])?(M[012])?(\+vague)?(\+moved)?|codex|pi", fullmatch=True)


def sets_of(most):
    return st.lists(NAMES, min_size=2, max_size=most).map(lambda names: parse_set(",".join(names)))


@given(sets_of(8))
def test_distances_are_hammings(names):
    distances = distances_of(names)
    for (i, a), (j, b) in itertools.permutations(enumerate(names), 2):
        assert distances[i, j] == hamming(a, b) > 0


@settings(max_examples=40)
@given(sets_of(5), st.integers(1, 5), st.booleans())
def test_exposure_is_the_mean_over_all_that_the_scheduler_can_draw(names, count, random_ties):
    count, met = min(count, len(names)), Counter()
    for anchor, *order in itertools.permutations(names):
        draw = SimpleNamespace(choice=lambda _, a=anchor: a, shuffle=lambda others, o=order: others.sort(key=o.index))
        met.update(nearest_harnesses(names, count, draw, random_ties))
    assert exposure(distances_of(names), count, random_ties) == pytest.approx([met[n] / met.total() for n in names])


@pytest.mark.parametrize("kind", ["nearest", "random", "repeat", "even", "uniform"])
@settings(max_examples=4)
@given(
    st.lists(st.sampled_from(SETS["all243"]), min_size=3, max_size=8, unique=True),
    st.integers(1, 4),
    st.integers(0, 99),
)
def test_anchors_are_uniform_and_the_printed_exposure_is_met(kind, names, repeats, seed):
    schedule = ScheduleSettings(kind=kind, repeats=repeats)
    scheduler = RepeatingScheduler(grain.MapDataset.source([["task"] * 840]), names, schedule, seed)
    steps = [Counter(p.harness for p in scheduler.assign(n + 1, None)) for n in range(repeats_of(schedule, len(names)))]
    assert chisquare([steps[0][name] for name in names]).pvalue > 1e-4
    printed = json.loads(describe_design(Settings(schedule=schedule), ",".join(names), None, True))["exposure"]
    met = sum(steps, Counter())
    assert printed == pytest.approx({name: met[name] / met.total() for name in names}, abs=0.06)


def test_the_papers_set_is_exposed_uniformly_only_at_two_with_random_ties():
    distances = distances_of(SETS["train18"])
    spreads = [np.ptp(exposure(distances, *case)) for case in [(2, True), (2, False), (4, True)]]
    assert [spread < 1e-12 for spread in spreads] == [True, False, False]
