"""The figures of a study, from workdirs that were written without running anything."""

from xml.etree import ElementTree

import pytest
from scipy import stats

from hs_jax.jobs.study.figure import draw
from hs_jax.jobs.study.protocol import Study
from hs_jax.jobs.study.summary import summarise_study
from hs_jax.jobs.study.table import study_table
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

    plain, better, once = (line.split() for line in study_table(summary).splitlines()[1:4])
    assert (plain[:3], plain[-1]) == (["plain", "3", "33.3"], "37.33")
    assert (better[6:11], once[:4]) == (["plain", "+11.0", "+8.5", "to", "+13.5"], ["once", "1", "90.0", "-"])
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
