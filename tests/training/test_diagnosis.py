import pytest

from hs_jax.training.diagnosis import warnings_for
from hs_jax.training.metrics import episode_metrics
from tests.support.episodes import token_call, token_episode

CALLS = [token_call(None, [1], [2])]


def row_for(rewards, **changes):
    episodes = [token_episode(CALLS, reward) for reward in rewards]
    healthy = {"logprob_gap_mean": 0.0}
    return episode_metrics(episodes, [0.0] * len(rewards)) | healthy | changes, episodes


def test_a_failure_is_counted_and_shown_but_is_no_zero():
    row, episodes = row_for([1.0, 0.0, None])
    assert (row["reward_mean"], row["episodes_failed"], row["statuses"]["sandbox_error"]) == (0.5, 1, 1)
    assert "1 of 3 episodes failed" in warnings_for([row], episodes)[0]


@pytest.mark.parametrize(
    ("rewards", "changes", "cause"),
    [
        ([0.0], {}, "rollout.group_size"),
        ([1.0, 1.0], {}, "harder tasks"),
        ([0.0, 0.0], {}, "calls no tools"),
        ([0.0, 0.0], {"grader_crashes": 2}, "tasks check"),
        ([0.0, 0.0], {"tool_calls": 4}, "easier tasks"),
    ],
)
def test_the_likeliest_cause_is_named_after_three_flat_steps(rewards, changes, cause):
    row, episodes = row_for(rewards, **changes)
    assert warnings_for([row] * 2, episodes) == []
    assert cause in warnings_for([row] * 3, episodes)[0]


def test_a_wide_gap_is_loud_at_once():
    row, episodes = row_for([0.0, 1.0], logprob_gap_mean=1)
    assert "disagree" in warnings_for([row], episodes)[0]
