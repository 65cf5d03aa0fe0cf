import asyncio
from statistics import fmean

import numpy as np
import pytest

import hs_jax
from hs_jax import Assignment, Episode, Grade, Status
from hs_jax.jobs.training.refill import count_refilled, sample_with_refills, stand_ins_of
from tests.support.runs import metrics, trained_weights

GRADER = """
from hs_jax import Grade
from hs_jax.acting.tasks.reply_hash import reply_hash

async def grade(task, sandbox, transcript):
    return await reply_hash(task, sandbox, transcript) if task.prompt == "Write 0." else Grade(0.0)
"""


def refilled(assigned, further, rounds):
    """A task in capitals has a signal, and x cannot be graded. Returns the rounds, the trained groups and the count."""
    asked = []

    async def sample(assignments):
        asked.append(" ".join(pair.task + pair.harness for pair in assignments))
        return [
            Episode(**vars(pair), step=1, rollout=number, seed=0, status=Status.COMPLETED, grade=grade)
            for pair in assignments
            for number in range(2)
            for grade in [None if pair.task == "x" else Grade(number * pair.task.isupper())]
        ]

    assignments = [Assignment(*word) for word in assigned.split()]
    stream = iter(further)
    episodes = asyncio.run(sample_with_refills(sample, assignments, lambda task: stream, rounds))
    assert len(episodes) == 2 * len(" ".join(asked).split())
    trained = " ".join(e.task + e.harness for e in episodes[::2] if not e.set_aside)
    return asked, trained, count_refilled(episodes, assignments)


@pytest.mark.parametrize(
    ("assigned", "further", "rounds", "expected"),
    [
        ("a1 B2", "CD", 0, (["a1 B2"], "a1 B2", 0)),
        ("A1 B2", "CD", 3, (["A1 B2"], "A1 B2", 0)),
        ("a1 B2 c3", "BdEEaFG", 9, (["a1 B2 c3", "d1 E3", "F1"], "B2 E3 F1", 2)),
        ("a1 b2", "cDE", 1, (["a1 b2", "c1 D2"], "a1 D2", 1)),
        ("a1 b2", "c", 9, (["a1 b2", "c1"], "a1 b2", 0)),
        ("a1 a1", "B", 1, (["a1 a1", "B1 B1"], "B1 B1", 1)),
        ("x1 A1", "B", 1, (["x1 A1", "B1"], "A1 B1", 1)),
        ("x1", "B", 1, (["x1"], "x1", 0)),
    ],
)
def test_a_group_without_signal_gives_its_place_to_a_new_task(assigned, further, rounds, expected):
    assert refilled(assigned, further, rounds) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"loss.algorithm": "ppo"},
        {"rollout.group_size": 1},
        {"schedule.plugin": "builtins:dict"},
        {"train.tasks_per_step": 4},
    ],
)
def test_a_refill_without_meaning_is_refused(train, tmp_path, changes):
    with pytest.raises(hs_jax.UserError, match=r"train\.refill cannot be used here"):
        train(tmp_path, changes | {"train.refill": 1})


@pytest.fixture
def one_task_with_signal(tmp_path):
    (tmp_path / "grader.py").write_text(GRADER)
    changes = {"tasks.grader": f"{tmp_path}/grader.py:grade", "train.tasks_per_step": 1, "train.refill": 3}
    return changes | {"rollout.max_turns": 1, "schedule.repeats": 1, "train.steps": 3}


@pytest.mark.ci
def test_a_refilled_run_learns_in_every_step_counts_all_episodes_and_resumes_exactly(
    train, tmp_path, one_task_with_signal
):
    changes = one_task_with_signal | {"engine.deterministic": True, "harnesses.train": "base"}
    whole = train(tmp_path / "whole", changes)
    episodes, rows = list(hs_jax.read_episodes(whole)), metrics(whole)
    for row in rows:
        own = [episode for episode in episodes if episode.step == row["step"]]
        trained = [episode for episode in own if not episode.set_aside]
        assert [episode.task for episode in trained] == ["suite/task0"] * 2 and row["gradient_norm"] > 0
        assert row["tokens_trained"] == sum(len(e.calls[0].tokens.sampled) for e in trained)
        assert (row["episodes"], row["groups_refilled"]) == (len(own), own[0].set_aside)
        assert row["reward_mean"] == pytest.approx(fmean(episode.reward for episode in own))
    assert sum(row["groups_refilled"] for row in rows) >= 2

    resumed = train(train(tmp_path / "resumed", changes | {"train.steps": 1}), changes | {"rollout.concurrency": 1})
    np.testing.assert_array_equal(trained_weights(resumed), trained_weights(whole))


@pytest.mark.full
def test_a_refill_keeps_to_the_bandits_harness_and_the_staleness(train, tmp_path, one_task_with_signal):
    changes = {"schedule.kind": "bandit", "bandit.warmup_steps": 1, "harnesses.train": "cover3", "train.staleness": 1}
    rows = metrics(train(tmp_path / "run", one_task_with_signal | changes))
    assert any(row["groups_refilled"] for row in rows)
    for row in rows:
        assert len(row["harnesses"]) == 1 and row["staleness_max"] <= 1 and row["gradient_norm"] > 0
        assert row["learnability"] == pytest.approx(1 / row["groups"], rel=1e-2)  # Groups set aside count as 0.


def test_in_a_mix_a_task_is_replaced_from_its_own_set_and_none_comes_twice():
    sets = [[f"{name}/{number}" for number in range(40)] for name in "ab"]
    further = stand_ins_of(sets, 4, seed=0)
    assert sorted([next(further("b/0")), *further("b/7")]) == sorted(sets[1])
    assert sorted(further("a/3")) == sorted(sets[0])
