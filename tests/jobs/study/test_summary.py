"""The figures of a study, from workdirs that were written without running anything."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from hs_jax.analysis.statistics import margin_over_tasks
from hs_jax.jobs.study.figure import draw
from hs_jax.jobs.study.protocol import Study
from hs_jax.jobs.study.summary import summarise_study
from hs_jax.jobs.study.table import study_markdown, study_table
from tests.support.workdirs import episode, write_config, write_evaluation, write_rows

BASE, OTHER = "S0T0O0C0W0", "S1T1O1C1W1"
SCORES = {"plain": [0.2, 0.5, 0.3], "better": [0.31, 0.6, 0.42], "once": [0.9]}
STUDY = Study(
    arms={"plain": {"paper": 37.33}, "better": {"against": "plain"}, "once": {"against": "plain"}, "late": {}}
)


@pytest.fixture
def root(tmp_path):
    for arm, scores in SCORES.items():
        for seed, score in enumerate(scores):
            write_evaluation(tmp_path / arm / f"seed_{seed}" / "eval", [episode("s/t", BASE, score)])
    return tmp_path


def test_intervals_are_students_across_seeds_and_differences_are_paired(root):
    summary = summarise_study(STUDY, str(root))
    arms = summary["arms"]
    assert (list(arms), summary["notes"]) == (list(SCORES), [])
    assert arms["plain"]["score"]["interval"] == pytest.approx(
        stats.ttest_1samp(SCORES["plain"], 0).confidence_interval()
    )
    paired = stats.ttest_rel(SCORES["better"], SCORES["plain"]).confidence_interval()
    assert arms["better"]["difference"] == {"value": pytest.approx(0.11), "interval": pytest.approx(paired)}
    assert arms["once"]["difference"] == {"value": pytest.approx(0.7), "interval": None}

    rows = {cells[0]: cells[1:] for line in study_table(summary).splitlines() if (cells := re.split("  +", line))}
    assert list(rows)[1:6] == ["plain", "better", "once", "better minus plain", "once minus plain"]
    assert "| plain | 33.3 | - | -4.6 to 71.3 | 20.0, 50.0, 30.0 | 37.33 |" in study_markdown(summary)
    assert "| once | 90.0 | - | - | 90.0 |" in study_markdown(summary)
    assert rows["better minus plain"] == ["+11.0", "-", "+8.5 to +13.5", "+11.0, +10.0, +12.0"]
    assert len(ElementTree.fromstring(draw(summary)).findall("{*}circle")) == 7 + 1


def test_what_a_run_spent_leaves_out_updates_that_did_not_happen(root):
    train = write_config(root / "once/seed_0/train", "train", {"train.minibatches": 2, "train.epochs": 3})
    row = {"tokens_trained": 100, "seconds": {"rollout": 2, "update": 1}, "gradient_norm": 0.0, "update_skipped": False}
    changes = [{"gradient_norm": None}, {}, {"update_skipped": True}, {}]
    write_rows(train / "metrics.jsonl", *(row | change | {"step": n} for n, change in enumerate(changes, start=1)))
    arm = summarise_study(STUDY, str(root))["arms"]["once"]
    assert (arm["updates"], arm["tokens"], arm["seconds"]) == (12, 400, 12)


def test_a_difference_between_runs_is_noted_unless_an_arm_makes_it(root):
    write_config(root / "better/seed_1/eval", "eval", {"rollout.temperature": 0.5, "rollout.concurrency": 2, "seed": 1})
    (note,) = summarise_study(STUDY, str(root))["notes"]
    assert note.startswith("The runs differ in rollout.temperature, which")
    planned = Study(arms=STUDY.arms | {"better": {"overrides": {"rollout.temperature": 0.5}}})
    assert summarise_study(planned, str(root))["notes"] == []


def test_every_suite_in_every_setting_counts_the_same_and_doubts_are_noted(root):
    episodes = [episode(f"large/{n}", name, 1.0) for n in range(9) for name in (BASE, OTHER)]
    episodes += [episode("large/0", "pi", 0.2), episode("small/0", BASE, 0.4), episode("small/0", OTHER, 0.0)]
    episodes += [episode("small/0", "pi", 0.6), episode("large/1", "pi", None)]
    write_evaluation(root / "late/seed_1/eval", episodes, trained_under=[BASE])
    summary = summarise_study(STUDY, str(root))
    cells = {name: cell["value"] for name, cell in summary["arms"]["late"]["cells"].items()}
    assert cells == pytest.approx({"large, white-box": 1, "large, pi": 0.2, "small, white-box": 0.2, "small, pi": 0.6})
    assert summary["arms"]["late"]["score"]["value"] == pytest.approx(0.5)
    table = study_table(summary)
    for text in ("small, pi", "late trained under 1 of the 3", "late, seed 1: 1 episode(s) have no", "DO NOT COMPARE"):
        assert text in table


def test_intervals_over_tasks_are_paired_and_count_a_task_once_for_all_seeds(tmp_path):
    random = np.random.default_rng(0)
    rewards = {arm: random.random((3, 12, 2)) for arm in "abc"}  # By seed, task and harness.
    for arm, own in rewards.items():
        for seed, tasks in enumerate(own):
            episodes = [episode(f"s/{n}", (BASE, OTHER)[h], reward) for (n, h), reward in np.ndenumerate(tasks)]
            write_evaluation(tmp_path / arm / f"seed_{seed}/eval_more", episodes[::-1] if arm == "b" else episodes)
            write_evaluation(tmp_path / arm / f"seed_{seed}/eval", episodes[:2])
    study = Study(arms={"a": {"against": "b, c"}, "b": {}, "c": {}}, evaluations={"more": {}})
    found = summarise_study(study, str(tmp_path))["arms"]["a"]["evaluations"]["more"]
    a = rewards["a"].mean(axis=2)
    assert found["score"]["over_tasks"] == pytest.approx(stats.ttest_1samp(a.mean(axis=0), 0).confidence_interval())
    for other in "bc":
        difference, theirs = found["differences"][other], rewards[other].mean(axis=2)
        expected = stats.ttest_rel(a.mean(axis=0), theirs.mean(axis=0)).confidence_interval()
        assert difference["over_tasks"] == pytest.approx(expected)
        assert difference["seeds"][1]["over_tasks"] == pytest.approx(
            stats.ttest_rel(a[1], theirs[1]).confidence_interval()
        )


def test_the_margin_over_two_suites_is_half_of_welchs():
    small, large = np.split(np.random.default_rng(0).random(40), [9])
    low, high = stats.ttest_ind(small, 3 * large, equal_var=False).confidence_interval()
    assert margin_over_tasks([small.tolist(), (3 * large).tolist()]) == pytest.approx((high - low) / 4)


def test_a_suites_name_stays_text_in_markdown(root):
    write_evaluation(root / "late/seed_0/eval", [episode("<b>|*/t", BASE, 1.0)])
    assert r"| \<b\>\|\*, white-box |" in study_markdown(summarise_study(STUDY, str(root)))
