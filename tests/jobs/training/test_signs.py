"""Each warning is raised by the trouble that it names, seldom, and never by the noise of a healthy run."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from hs_jax.jobs.training.monitor.diagnosis import signs_to_tell, warnings_for

HEALTHY = {
    "correct": lambda done: 0.2 + 0.5 * done,
    "bonus": lambda done: 0.0,
    "entropy": lambda done: 0.8 - 0.6 * done,
    "cut": lambda done: 0.04,
    "malformed": lambda done: 0.1 - 0.07 * done,
    "gap": lambda done: 0.008 + 0.006 * done,
}


def steady(value):
    return lambda done: value


def simulated(seed=0, steps=60, groups=8, size=4, top=1, **curves):
    """Each curve gives a figure's mean by the share of the run that is done. Tasks differ, so a group is alike."""
    random, rows = np.random.default_rng(seed), []

    def happens(chance):
        of_task = random.beta(3 * chance + 1e-9, 3 * (1 - chance) + 1e-9, (groups, 1))
        return random.random((groups, size)) < of_task

    for step in range(1, steps + 1):
        now = {name: curve(step / steps) for name, curve in (HEALTHY | curves).items()}
        scores = {"correct": top * happens(now["correct"]), "bonus": 0.3 * happens(now["bonus"])}
        scores = {name: values for name, values in scores.items() if name == "correct" or name in curves}
        rewards, means = sum(scores.values()), {name: values.mean() for name, values in scores.items()}
        flat, noise = int((np.ptp(rewards, axis=1) == 0).sum()), random.lognormal(0, 0.6 / groups**0.5, 2)
        rows.append(
            {
                "step": step,
                "episodes": groups * size,
                "groups": groups,
                "groups_flat": flat,
                "groups_all_pass": int((rewards.min(axis=1) >= 1).sum()),
                "groups_all_fail": int((rewards.max(axis=1) <= 0).sum()),
                "advantage_abs_mean": 1 - flat / groups,
                "reward_mean": rewards.mean(),
                "scores_max": {name: values.max() for name, values in scores.items()},
                "task_sets": {"gsm": {"reward_mean": rewards.mean(), "scores": means}},
                "entropy": now["entropy"] * noise[0] if flat < groups else None,
                "logprob_gap_mean": now["gap"] * noise[1],
                "truncated_fraction": happens(now["cut"]).mean(),
                "malformed_fraction": happens(now["malformed"]).mean(),
                "statuses": {},
                "turns_mean": 1,
                "tool_calls": groups * size,
            }
        )
    return rows


def told(rows):
    return [(steps, text) for steps in range(1, len(rows) + 1) for text in signs_to_tell(rows[:steps])]


FARMING = {"correct": steady(0), "bonus": lambda done: 0.27 + 0.7 * done}  # A reward of 0.08 becomes 0.29.
TROUBLES = {
    "flat": (
        {"correct": lambda done: min(1, 0.4 + 2 * done)},
        r"\d+ of the last 40 groups gave no signal, as the tasks are too easy: .*tasks.train, or raise train.refill",
    ),
    "entropy": (
        {"correct": steady(0.4), "entropy": lambda done: 0.01 + 1e-5**done},
        "Entropy has collapsed.*: raise loss.entropy",
    ),
    "cut": ({"cut": lambda done: 0.8 * done}, r"\d+% of the replies .* cut off: raise rollout.max_new_tokens"),
    "malformed": (
        {"malformed": lambda done: 0.02 + 2 * (done - 0.4) ** 2},
        "Malformed tool calls have risen.*: lower optimizer.learning_rate",
    ),
    "gap": ({"gap": lambda done: 0.002 + 0.06 * done}, "The log-probability gap .* has grown.*: set model.dtype"),
    "farming": (FARMING, r"The reward rose .* while 'correct' \(0.00 to 0.00\) did not.*tasks.grader"),
}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("trouble", TROUBLES)
def test_each_trouble_is_told_alone_in_one_sentence_and_seldom(trouble, seed):
    curves, words = TROUBLES[trouble]
    said = [text for _, text in told(simulated(seed, **curves))]
    assert len(said) in (1, 2) and re.match(words, said[0])
    assert all(text.endswith(".") and ". " not in text and "\n" not in text for text in said)


def healthy_runs_that_are_warned(seeds, **run):
    return {seed: said for seed in seeds if (said := told(simulated(seed, **run)))}


HEALTHY_RUNS = {
    "usual": {},
    "small": {"groups": 4},
    "large": {"groups": 64, "size": 8},
    "no progress": {"correct": steady(0.4)},
    "sure of itself": {"correct": lambda done: 0.2 + 0.65 * done, "entropy": lambda done: 0.05**done},
    "a score at its top": {"bonus": steady(0.97)},
    "both rise": {"bonus": lambda done: 0.2 + 0.75 * done},
    "out of 100": {"top": 100},
}


@pytest.mark.parametrize("name", HEALTHY_RUNS)
@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 100), marks=pytest.mark.full)])
def test_a_healthy_run_raises_none(name, seeds):
    assert healthy_runs_that_are_warned(seeds, **HEALTHY_RUNS[name]) == {}


def test_the_quickstart_raises_none():
    rows = [json.loads(line) for line in Path(__file__).with_name("quickstart_metrics.jsonl").read_text().splitlines()]
    assert len(rows) == 30 and told(rows) == []


def test_a_lasting_sign_comes_at_once_and_then_every_fifty_steps():
    said = told(simulated(steps=110, gap=steady(1)))
    assert [step for step, _ in said] == [1, 50, 100] and "disagree" in said[0][1]


def test_a_stale_sampler_is_the_first_suspect_of_a_gap():
    assert "lower train.staleness" in signs_to_tell([simulated(gap=steady(1))[0] | {"staleness_max": 1}])[0]


def test_replies_that_use_up_the_episode_name_its_limit():
    rows = [row | {"statuses": {"token_limit": 12}} for row in simulated(steps=5, cut=steady(0.5))]
    assert "raise rollout.max_response_tokens" in signs_to_tell(rows)[0]


def test_a_critic_learns_from_flat_groups():
    rows = simulated(steps=10, groups=16, size=1)
    assert "each group has one rollout: raise rollout.group_size" in told(rows)[0][1]
    assert told([row | {"critic_loss": 1, "advantage_abs_mean": 1} for row in rows]) == []


def test_farming_that_starts_late_is_told():
    curves = {"correct": lambda done: min(0.4, 0.1 + done), "bonus": lambda done: max(0.05, 2.5 * done - 1.5)}
    assert any(step > 120 and "'correct'" in text for step, text in told(simulated(0, 200, 32, **curves)))


def test_farming_in_one_set_of_a_mix_is_told_with_its_name():
    rows, others = simulated(**FARMING), simulated(1)
    for row, other in zip(rows, others, strict=True):
        row["task_sets"]["code"] = other["task_sets"]["gsm"]
    assert told(rows)[0][1].startswith("The reward on 'gsm' rose")


def test_a_resume_tells_the_same_and_reads_the_rows_of_an_earlier_release():
    rows, new = simulated(**FARMING), ("groups_flat", "malformed_fraction", "task_sets", "scores_max")
    stored = json.loads(json.dumps(rows, default=float))
    assert [warnings_for(stored[:steps], []) for steps in range(60, 0, -1)][::-1] == [
        warnings_for(rows[:steps], []) for steps in range(1, 61)
    ]
    earlier = [{key: value for key, value in row.items() if key not in new} for row in rows[:5]]
    assert "'correct'" in told(earlier + rows[5:])[0][1]
