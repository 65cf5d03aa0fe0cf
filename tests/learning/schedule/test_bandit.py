import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hs_jax.core.protocols import Feedback
from hs_jax.core.settings import BanditSettings
from hs_jax.learning.schedule.bandit import HarnessBandit
from hs_jax.learning.schedule.pipeline import task_batches


def play(signals, last, arms="abc", first=1, state=None, seed=0, **settings):
    """`signals(step, arm)` gives the mean absolute advantage and the sketch. Returns a row a step, and the state."""
    bandit = HarnessBandit(task_batches(range(50_000), 2, seed), list(arms), BanditSettings(**settings), seed)
    rows, state = [], state or bandit.initial_state()
    for step in range(first, last + 1):
        assignments = tuple(bandit.assign(step, state))
        (arm,) = {pair.harness for pair in assignments}
        advantage, sketch = signals(step, arm)
        sketch = None if sketch is None else np.array(sketch, np.float32)
        before, state = (
            state,
            bandit.observe(
                state,
                Feedback(
                    step=step,
                    assignments=assignments,
                    metrics={"advantage_abs_mean": advantage},
                    gradient_sketch=sketch,
                ),
            ),
        )
        rows.append({"arm": arm, "tasks": [pair.task for pair in assignments], **bandit.metrics(step, before, state)})
    return rows, state


def noise(step, arm):
    random = np.random.default_rng([step, ord(arm)])
    return random.random(), random.normal(size=16)


def test_a_trace_worked_out_on_paper():
    """With a window of 3, all values starting at 0.5, and Q = 0.7 Q + 0.3 (L' + T') / 2:

    step arm  L    sketch  T                                        L'   T'      Q
    1    a    0.2  (1, 0)  none                                     0.5  0.5     0.5
    2    b    0.6  (0, 2)  cos 0                                    1    0.5     0.575
    3    c    0.3  (3, 4)  (0.6 + 0.8) / 2 = 0.7                    0.25 1       0.5375
    4    a    0.4  (0, -1) (-1 - 0.8) / 2 = -0.9                    1/3  0       0.4; its sketch is now (0.7, -0.3)
    5    b    0.1  (1, 0)  (0.7 / sqrt(0.58) + 0.6) / 2 = 0.759573  0    1       0.5525

    Step 6: the scores are Q + 0.3 / sqrt(visits + 1) = 0.573205, 0.725705, 0.749632. Their softmax at 0.3 is
    0.224070, 0.372521, 0.403409, and p = 0.85 softmax + 0.05.
    """
    trace = [(0.2, (1, 0)), (0.6, (0, 2)), (0.3, (3, 4)), (0.4, (0, -1)), (0.1, (1, 0)), (0, None)]
    rows, _ = play(lambda step, _: trace[step - 1], 6, warmup_steps=5, window=3)
    assert [row["arm"] for row in rows[:5]] == list("abcab")
    assert [row["transferability"] for row in rows] == pytest.approx([None, 0, 0.7, -0.9, 0.759573, None], abs=1e-6)
    assert [row["arm_values"][row["arm"]] for row in rows[:5]] == pytest.approx([0.5, 0.575, 0.5375, 0.4, 0.5525])
    assert rows[4]["arm_probabilities"] == pytest.approx(dict.fromkeys("abc", 1 / 3))
    assert rows[5]["arm_probabilities"] == pytest.approx({"a": 0.24046, "b": 0.36664, "c": 0.39290}, abs=1e-4)


SIGNALS = st.tuples(st.none() | st.floats(0, 1e6), st.none() | st.tuples(*[st.floats(-1e6, 1e6, width=32)] * 2))


@given(st.lists(SIGNALS, min_size=1, max_size=20), st.integers(1, 6), st.floats(0, 1), st.floats(1e-6, 10))
def test_no_arm_ever_goes_under_its_floor(signals, arms, floor, temperature):
    settings = {"warmup_steps": 2, "floor": floor, "temperature": temperature}
    rows, state = play(lambda step, _: signals[step - 1], len(signals), "abcdef"[:arms], **settings)
    for row in rows:
        assert min(row["arm_probabilities"].values()) >= floor / arms
        assert sum(row["arm_probabilities"].values()) == pytest.approx(1)
    json.dumps([rows, state], allow_nan=False)


def test_arms_are_drawn_as_often_as_the_logged_probabilities_say():
    rows, _ = play(lambda step, arm: (float(arm == "a"), None), 3000, warmup_steps=0, transfer_weight=0)
    for arm, count in Counter(row["arm"] for row in rows).items():
        expected = sum(row["arm_probabilities"][arm] for row in rows)
        assert abs(count - expected) < 4 * expected**0.5


@pytest.mark.parametrize("seed", range(3))
def test_it_follows_a_best_arm_that_changes(seed):
    def signals(step, arm):
        advantage, sketch = noise(step, arm)
        is_best = arm == ("b" if step <= 150 else "e")
        return 0.2 * advantage + is_best, 0.3 * sketch + 0.2 + is_best  # The best lies along what all have in common.

    rows, _ = play(signals, 300, "abcdef", seed=seed)
    for stretch, best in ((rows[50:150], "b"), (rows[200:], "e")):
        assert Counter(row["arm"] for row in stretch).most_common(1)[0][0] == best
        assert np.mean([row["arm_probabilities"][best] for row in stretch]) > 2 / 6


@pytest.mark.parametrize(("weight", "best"), [(0, "a"), (1, "b")])
def test_either_signal_can_be_used_alone(weight, best):
    signals = {"a": (0.9, (1, 0)), "b": (0.1, (1, 1)), "c": (0.5, (0, 1))}
    rows, _ = play(lambda _, arm: signals[arm], 60, transfer_weight=weight)
    assert rows[-1]["arm_values"][best] == pytest.approx(1, abs=0.01)
    assert sorted(rows[-1]["arm_values"].values())[-2] < 0.51


def test_it_resumes_exactly_from_json_in_any_order_of_keys():
    whole, _ = play(noise, 60, "fedcba")
    first, state = play(noise, 37, "fedcba")
    second, _ = play(noise, 60, "fedcba", first=38, state=json.loads(json.dumps(state, sort_keys=True)))
    assert first + second == whole
    assert [row["arm"] for row in play(noise, 60, "fedcba", seed=1)[0]] != [row["arm"] for row in whole]
    assert len({task for row in whole for task in row["tasks"]}) == 2 * 60


def test_a_zero_gradient_transfers_nothing_and_is_no_direction_to_compare_with():
    sketches = {"a": (0, 0), "b": (1e-30, 0), "c": (1e-30, 0)}
    rows, _ = play(lambda _, arm: (0.0, sketches[arm]), 4)
    assert [row["transferability"] for row in rows] == [None, None, 1, 0]
