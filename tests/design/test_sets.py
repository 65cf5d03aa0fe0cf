import itertools
from collections import Counter

import pytest

from hs_jax.design.sets import SETS, parse_set
from hs_jax.design.space import balance_of, hamming
from hs_jax.errors import UserError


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


@pytest.mark.parametrize(("text", "message"), [("trian18", "mean train18"), ("S3T0O0C0W0", "0 to 2"), (",", "No harn")])
def test_a_wrong_name_is_explained(text, message):
    with pytest.raises(UserError, match=message):
        parse_set(text)
