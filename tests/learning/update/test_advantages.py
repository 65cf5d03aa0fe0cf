import numpy as np
import pytest

from hs_jax.core.settings import LossSettings
from hs_jax.learning.update.advantages import group_advantages
from hs_jax.learning.update.batch import grpo_batch
from tests.support.episodes import token_call, token_episode


def batch_of(episodes, skip=False, **loss):
    return grpo_batch(episodes, LossSettings(**loss), [256], 1, skip, response_tokens=1)


def trained(batch, column):
    rows = batch.packed.micro_batches
    return np.concatenate([getattr(r.targets, column)[r.targets.weight > 0] for r in rows]).tolist()


def test_equal_rewards_and_lone_rollouts_give_exactly_zero():
    assert not group_advantages(list(np.full(8, 0.35, np.float32)), [0] * 8).any()
    assert not group_advantages([0.1 + 0.2, 0.3], [0, 0]).any()
    assert group_advantages([0.7], [0], ddof=1).tolist() == [0]


@pytest.mark.parametrize(("ddof", "expected"), [(0, 2.646), (1, 2.475)])
def test_one_odd_reward_of_eight(ddof, expected):
    assert group_advantages([0.35] * 7 + [0.95], [0] * 8, ddof=ddof)[-1] == pytest.approx(expected, abs=1e-3)


def test_groups_are_found_by_key():
    order = np.random.default_rng(0).permutation(11)
    groups, rewards = np.array([*"aaaabbbcccc"])[order], np.array([0, 1, 2, 3, 5, 5, 5, 9, 0, 0, 1.0])[order]
    advantages = group_advantages(list(rewards), list(groups))
    assert not advantages[groups == "b"].any()
    for group in "ac":
        assert advantages[groups == group].sum() == pytest.approx(0)
        assert advantages[groups == group].std() == pytest.approx(1, abs=1e-5)


def test_one_task_under_two_harnesses_is_two_groups():
    calls = [token_call(None, [1], [2])]
    episodes = [token_episode(calls, reward, harness=name) for reward, name in [(0, "x"), (0, "x"), (1, "y"), (1, "y")]]
    assert not batch_of(episodes).advantages.any()


def test_segments_inherit_the_advantage_and_count_once_in_the_baseline():
    segments = [token_call(None, [1, number], [7]) for number in range(3)]
    batch = batch_of([token_episode(segments, 1.0), token_episode([token_call(None, [2], [8])], 0.0)])
    assert sorted(trained(batch, "advantage")) == pytest.approx([-1, 1, 1, 1], abs=1e-5)
    assert batch.denominator == 4


def test_a_failed_episode_is_in_neither_the_baseline_nor_the_loss():
    batch = batch_of([token_episode([token_call(None, [1], [2, 3])], reward) for reward in (1.0, 0.0, None)])
    assert batch.advantages == pytest.approx([1, -1, 0], abs=1e-5)
    assert set(trained(batch, "episode")) == {0, 1}
    assert batch.denominator == 4


def test_flat_groups_are_skipped_but_still_count():
    pairs = [(1.0, "mixed"), (0.0, "mixed"), (1.0, "flat"), (1.0, "flat")]
    episodes = [token_episode([token_call(None, [1], [2, 3])], *pair) for pair in pairs]
    batch = batch_of(episodes, skip=True)
    assert (set(trained(batch, "episode")), batch.denominator) == ({0, 1}, 8)
    assert set(trained(batch_of(episodes, skip=True, entropy=0.1), "episode")) == {0, 1, 2, 3}
    assert trained(batch_of(episodes[2:], skip=True), "token") == [2, 3], "one path stays, to measure the gap on"


def test_summaries_are_trained_only_when_given_a_weight():
    episodes = [token_episode([token_call(None, [1], [2]), token_call(0, [3], [4], "summary")], 1.0)]
    assert trained(batch_of(episodes), "token") == [2]
    assert trained(batch_of(episodes, summary_weight=0.5), "weight") == [1, 0.5]
