import dataclasses

import pytest

from hs_jax.core.errors import EngineError, UserError
from hs_jax.core.trajectory.episode import Grade, Status
from hs_jax.jobs.training.monitor.diagnosis import FailureWatch, warnings_for
from hs_jax.jobs.training.monitor.metrics import episode_metrics
from tests.support.episodes import token_call, token_episode

CALLS = [token_call(None, [1], [2])]


def row_for(rewards, tasks="a", **changes):
    episodes = [token_episode(CALLS, reward, task) for task in tasks for reward in rewards]
    healthy = {"logprob_gap_mean": 0.0}
    return episode_metrics(episodes, [0.0] * len(episodes)) | healthy | changes, episodes


def test_a_failure_is_counted_and_shown_but_is_no_zero():
    row, episodes = row_for([1.0, 0.0, None])
    assert (row["reward_mean"], row["episodes_failed"], row["statuses"]["sandbox_error"]) == (0.5, 1, 1)
    assert "1 of 3 episodes failed" in warnings_for([row], episodes)[0]


def test_a_crashed_grader_is_told_at_first_and_then_now_and_again():
    row, episodes = row_for([1.0, 0.0], grader_crashes=1, advantage_abs_mean=1)
    episodes[1] = dataclasses.replace(episodes[1], grade=Grade(0.0, output="Too slow.", crashed=True))
    assert [steps for steps in range(1, 12) if "Too slow." in "".join(warnings_for([row] * steps, episodes))] == [1, 10]


@pytest.mark.parametrize(
    ("rewards", "changes", "cause"),
    [
        ([0.0], {}, "rollout.group_size"),
        ([1.0, 1.0], {}, "harder tasks"),
        ([0.0, 0.0], {}, "calls no tools"),
        ([0.0, 0.0], {"grader_crashes": 4}, "tasks check"),
        ([0.0, 0.0], {"tool_calls": 4}, "easier tasks"),
        ([0.3, 0.3], {}, "same reward: raise rollout.temperature"),
    ],
)
def test_the_likeliest_cause_is_named_after_three_flat_steps(rewards, changes, cause):
    row, episodes = row_for(rewards, "ab", **changes)
    assert warnings_for([row] * 2, episodes) == []
    assert cause in warnings_for([row] * 3, episodes)[0]


def test_a_wide_gap_is_loud_at_once():
    row, episodes = row_for([0.0, 1.0], logprob_gap_mean=1)
    assert "disagree" in warnings_for([row], episodes)[0]


def step_with(*failures, size=4):
    failed = [dataclasses.replace(token_episode(CALLS, None), status=status, error=f"{status}!") for status in failures]
    return failed + [token_episode(CALLS, 1.0)] * (size - len(failed))


def test_three_mostly_failed_steps_in_a_row_stop_the_run_with_the_commonest_cause():
    watch, judge = FailureWatch(), Status.JUDGE_ERROR
    bad, half = step_with(Status.ENGINE_ERROR, judge, judge), step_with(judge, judge)
    for step, episodes in enumerate([bad, bad, half, bad, bad], start=1):
        watch.check(step, episodes)
    with pytest.raises(UserError, match=r"Step 6: 3 of 4 .* 2 judge_error, 1 engine_error\. For example.*judge_error!"):
        watch.check(6, bad)


def test_a_dead_engine_stops_the_run_at_once_in_a_way_that_a_launcher_restarts():
    with pytest.raises(EngineError, match="4 engine_error"):
        FailureWatch().check(7, step_with(*[Status.ENGINE_ERROR] * 4))


def test_long_prompts_stop_a_run_only_at_its_start():
    watch, mostly = FailureWatch(), step_with(*[Status.PROMPT_TOO_LONG] * 3)
    with pytest.raises(UserError, match=r"Step 3.*prompt_too_long"):
        for step in range(1, 9):
            watch.check(step, mostly)
    for step in range(4, 9):
        watch.check(step, step_with(*[Status.PROMPT_TOO_LONG] * 4))
