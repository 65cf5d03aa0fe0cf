import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.random import RandomState

from hs_jax.core.design.arrays import could_exist, draw_array
from hs_jax.core.design.generate import generate, generate_rows
from hs_jax.core.design.neighbours import distances_of, exposure, nearest
from hs_jax.core.design.sets import SETS
from hs_jax.core.design.space import PAPER, balance_of, levels_of
from hs_jax.core.errors import UserError

SEEDS = st.integers(0, 99)


def pair_counts(rows, sizes):
    """For any two columns, how often each pair of their levels occurs."""
    for i, j in itertools.combinations(range(len(sizes)), 2):
        seen = Counter((row[i], row[j]) for row in rows)
        yield [seen[pair] for pair in itertools.product(range(sizes[i]), range(sizes[j]))]


def is_array(rows, sizes):
    return all(set(counts) == {len(rows) / len(counts)} for counts in pair_counts(np.array(rows).tolist(), sizes))


def chi_squared(rows, sizes):
    return sum(len(counts) * np.var(counts) / np.mean(counts) for counts in pair_counts(rows, sizes))


KNOWN = {
    "Rao-Hamming": [(8, "2^7"), (9, "3^4"), (16, "4^5"), (25, "5^6"), (27, "3^13"), (64, "8^9"), (81, "9^10")],
    "Plackett-Burman": [(12, "2^11"), (20, "2^19"), (24, "2^23")],
    "Addelman-Kempthorne": [(18, "3^7"), (32, "4^9"), (50, "5^11"), (98, "7^15")],
    "mixed": [(18, "2 3^7"), (18, "6 3^6"), (16, "4 2^12"), (36, "2^11 3^12"), (36, "4 3^13"), (45, "5 3^7")],
    "products": [(36, "6^3"), (72, "6^2 3^4"), (144, "4^5 3^4"), (100, "10^3"), (30, "2 3 5")],
}


@pytest.mark.parametrize(("count", "text"), [case for cases in KNOWN.values() for case in cases])
def test_the_classical_arrays_are_known(count, text):
    powers = [part.partition("^") for part in text.split()]
    sizes = [int(size) for size, _, times in powers for _ in range(int(times or 1))]
    for seed in range(5):
        rows = draw_array(count, sizes, RandomState(seed))
        assert rows.shape == (count, len(sizes))
        assert is_array(rows, sizes)


@given(st.lists(st.sampled_from([2, 2, 2, 3, 3, 3, 4, 5, 6, 8, 9]), min_size=2, max_size=8), SEEDS)
def test_whatever_is_drawn_is_an_array_and_no_seed_finds_more(sizes, seed):
    for count in (count for count in range(1, 150) if could_exist(count, sizes)):
        rows = draw_array(count, sizes, RandomState(seed))
        assert (rows is None) == (draw_array(count, sizes, RandomState(100)) is None)
        assert rows is None or (len(rows) == count and is_array(rows, sizes))


@settings(max_examples=8)
@given(st.lists(st.integers(3, 4), min_size=5, max_size=5), st.lists(st.integers(2, 5), max_size=3), st.data())
def test_generated_sets_are_balanced_disjoint_and_say_how_well(five, added, data):
    sizes = five + added
    space, budget = dict(zip("STOCWABD", sizes, strict=False)), data.draw(st.integers(max(sizes), 48))
    train, heldout = generate(space, budget, data.draw(SEEDS))
    assert len({*train, *heldout}) == len(train) + len(heldout)
    assert train[0] == "S0T0O0C0W0"
    assert len(train) == budget or (len(train) < budget and balance_of(train, space).strength == 2)
    assert len(heldout) % math.lcm(*sizes) == 0 or 2 * len(heldout) < math.lcm(*sizes)
    for names in (train, heldout):
        rows = [[levels_of(name).get(letter, 0) for letter in space] for name in names]
        for column, size in zip(np.array(rows).T, sizes, strict=True):
            assert np.ptp(np.bincount(column, minlength=size)) == bool(len(rows) % size)
        balance, counts = balance_of(names, space), list(pair_counts(rows, sizes))
        assert balance.imbalance == pytest.approx(max(np.abs(one - np.mean(one)).max() for one in counts))
        assert balance.missing_pairs == sum(one.count(0) for one in counts)
        assert (balance.strength == 2) == is_array(rows, sizes)


@pytest.mark.parametrize(
    ("added", "count"), [({}, 18), ({"M": 2}, 18), ({"O": 4}, 36), ({"O": 5, "M": 3}, 45), ({"O": 4, "M": 2}, 72)]
)
def test_a_large_budget_gives_the_smallest_array_and_a_held_out_one(added, count):
    for names in generate(PAPER | added, 256, seed=0):
        assert (len(set(names)), balance_of(names, PAPER | added).strength) == (count, 2)


def test_a_search_beats_chance_by_far_and_depends_only_on_its_seed():
    sizes, random = [3, 3, 4, 3, 3, 2], RandomState(0)
    first, again, other = (generate_rows(sizes, 12, seed)[0].tolist() for seed in (0, 0, 1))
    shuffled = [np.column_stack([random.permutation(column) for column in np.array(first).T]) for _ in range(100)]
    assert chi_squared(first, sizes) < 0.75 * min(chi_squared(rows.tolist(), sizes) for rows in shuffled)
    assert first == again != other


def test_in_the_papers_space_neighbours_are_as_good_as_the_papers():
    ours, theirs = distances_of(generate(PAPER, 18, seed=0)[0]), distances_of(SETS["train18"])
    assert all(own <= other for own, other in zip(nearest(ours), nearest(theirs), strict=True))
    assert exposure(ours, 2) == pytest.approx(1 / 18)


@pytest.mark.parametrize(
    ("sizes", "budget", "message"),
    [([3, 5, 3], 4, "from 5"), ([3] * 5, 257, "to 256"), ([2, 3], 6, "no room"), ([2, 3, 5], 16, "no room")],
)
def test_limits_are_stated(sizes, budget, message):
    with pytest.raises(UserError, match=message):
        generate_rows(sizes, budget, seed=0)
