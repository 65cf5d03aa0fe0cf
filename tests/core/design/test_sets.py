import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hs_jax.core.design.perturbations import PERTURBATIONS
from hs_jax.core.design.sets import SETS, differing_only_in_perturbations, parse_set
from hs_jax.core.design.space import balance_of, hamming
from hs_jax.core.errors import UserError


def test_the_training_set_holds_every_pair_of_levels_twice():
    for i, j in itertools.combinations(range(1, 10, 2), 2):
        assert list(Counter((code[i], code[j]) for code in SETS["train18"]).values()) == [2] * 9
    assert balance_of(SETS["train18"]).strength == 2


def test_the_held_out_set_is_disjoint_and_balanced_in_levels_only():
    assert len({*SETS["train18"], *SETS["heldout18"]}) == 36
    balance = balance_of(SETS["heldout18"])
    assert (balance.strength, list(balance.level_counts.values())) == (1, [[6, 6, 6]] * 5)


def test_hamming_counts_the_components_that_differ():
    assert [hamming("S0T0O0C0W0", other) for other in ("S0T0O0C0W0", "S0T2O0C1W0", "my.py:Agent")] == [0, 2, 5]


def test_sets_and_codes_combine_without_repeats():
    assert parse_set("base, s1t1o1c1w1,S0T0O0C0W0") == ("S0T0O0C0W0", "S1T1O1C1W1")
    assert len(parse_set("train18,all243")) == 243


@pytest.mark.parametrize(
    ("text", "message"), [("trian18", "mean train18"), ("S0T0O0C0W0S1", "a code"), (",", "No harn")]
)
def test_a_wrong_name_is_explained(text, message):
    with pytest.raises(UserError, match=message):
        parse_set(text)


@given(st.lists(st.sampled_from(list(PERTURBATIONS)), min_size=1))
def test_a_perturbed_harness_has_one_name(words):
    (name,) = parse_set("+".join(["s0t1o2c0w1", *words]))
    assert parse_set(" + ".join(["S0T1O2C0W1", *map(str.upper, reversed(words))])) == parse_set(name) == (name,)
    assert hamming("S0T1O2C0W0", name) == 1 + len(set(words))


def test_a_perturbation_applies_to_each_member_and_transfer_stands_for_all():
    assert parse_set("heldout18+timeouts") == tuple(f"{code}+timeouts" for code in SETS["heldout18"])
    assert parse_set("base+transfer") == ("S0T0O0C0W0", *(f"S0T0O0C0W0+{name}" for name in PERTURBATIONS))
    assert len(parse_set("base+vague+transfer")) == len(PERTURBATIONS)
    assert balance_of(parse_set("train18+transfer")).strength == 2


def test_a_plus_in_a_path_is_no_perturbation():
    assert parse_set("c++/a+b.toml,a+moved.py:Agent") == ("c++/a+b.toml", "a+moved.py:Agent")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base+timeout", "Did you mean timeouts"),
        ("base+", "Unknown perturbation"),
        ("bsae+timeouts", "Did you mean base"),
        ("transfer", r"as in base\+transfer"),
        ("+moved", r"as in base\+moved"),
        ("codex+timeouts", "codex runs its own tools"),
        ("mine.toml+transfer", "cannot be perturbed"),
        ("mine.py:Agent+moved", "cannot be perturbed"),
    ],
)
def test_a_wrong_perturbation_is_explained(text, message):
    with pytest.raises(UserError, match=message):
        parse_set(text)


def test_a_perturbation_does_not_make_trained_components_unseen():
    heldout = parse_set("base,base+moved,base+vague,S1T0O0C0W0+moved")
    assert differing_only_in_perturbations(heldout, ["S0T0O0C0W0+moved"]) == ["S0T0O0C0W0", "S0T0O0C0W0+vague"]
