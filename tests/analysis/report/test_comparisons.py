import csv
import dataclasses

import pytest
from bs4 import BeautifulSoup

from hs_jax.cli.main import main
from hs_jax.core.trajectory.episode import Grade
from hs_jax.workdir.layout import Parent, RunRecord, task_fingerprints
from hs_jax.workdir.writer import Workdir
from tests.support.scripted import settings_with
from tests.support.workdirs import episode, write_config, write_evaluation, write_results, write_rows

BASE = "S0T0O0C0W0"
TASKS = [f"suite/{number}" for number in range(8)]


def trained(folder, scores, done, steps=None, changes=None):
    """`scores` has the score of each evaluated step."""
    write_config(folder, "train", {"train.steps": steps or done} | (changes or {}))
    write_rows(folder / "metrics.jsonl", *({"step": step} for step in range(1, done + 1)))
    for step, score in scores.items():
        write_results(Workdir(folder).evaluation_of(step), [episode(task, BASE, score) for task in TASKS])
    return folder


def evaluated(folder, score, changes=None, fingerprints=None, tasks=TASKS):
    settings = settings_with({"model.path": "nano", "eval.tasks": "suite"} | (changes or {}))
    Workdir(folder).write_record(RunRecord.of("eval", settings, fingerprints or {}))
    return write_results(folder, [episode(task, BASE, score) for task in tasks])


@pytest.fixture
def report(tmp_path, capsys):
    def made(*runs):
        """What is printed, the CSV's rows and the page."""
        for name in ("out.csv", "out.html"):
            assert main(["report", *map(str, runs), f"--out={tmp_path / name}"]) == 0
            printed = capsys.readouterr().out
        rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
        return printed, rows, BeautifulSoup((tmp_path / "out.html").read_text(), "html.parser")

    return made


def changes_in(rows):
    return {(r["source"], r["column"]): pytest.approx(float(r["value"])) for r in rows if r["table"] == "change"}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("step", [0, 10])
def test_a_branch_is_held_against_the_step_that_it_came_from(tmp_path, report, order, step):
    """The parent was stopped, so its only evaluation is that of step 0."""
    parent = trained(tmp_path / "runs" / "a", {0: 0.25}, done=10, steps=30)
    origin = {"model.path": "./runs/a/", "model.step": step}
    branch = trained(tmp_path / "runs" / "b", {0: 0.5, 4: 0.375}, done=4, changes=origin)
    printed, rows, page = report(*[parent, branch][::order])
    assert changes_in(rows) == {("b, step 4", "b, step 0"): -0.125}
    for text in (printed, page.text):
        assert "Training lowered the score by 12.5 points." in text and "ahead" not in text
        assert f"the step that it came from: {'a, step 10' if step else 'a checkpoint of a'}." in text


def test_a_branch_knows_the_step_that_was_its_parents_last(tmp_path, report):
    parent = trained(tmp_path / "a", {0: 0}, done=10)
    branch = Workdir(trained(tmp_path / "b", {0: 0, 4: 1}, done=4, changes={"model.path": "a"}))
    branch.write_record(dataclasses.replace(branch.read_record(), parent=Parent(10, "digest")))
    assert "the step that it came from: a, step 10." in report(parent, branch)[0]


def test_a_branch_meets_its_parent_after_equal_training(tmp_path, report):
    parent = trained(tmp_path / "a", {0: 0.1, 10: 0.5, 20: 0.6, 30: 0.9}, done=30)
    origin = {"model.path": str(parent), "model.step": 10}
    branch = trained(tmp_path / "b", {0: 0.5, 10: 0.7, 15: 0.8}, done=15, changes=origin)
    printed, rows, _ = report(parent, branch)
    assert list(changes_in(rows))[2:] == [("b, step 10", "a, step 20")]
    assert "At step 10, it is 10.0 points ahead of a, step 20." in printed
    _, rows, _ = report(parent, evaluated(tmp_path / "e", 0.5, origin))
    assert changes_in(rows)["e", "a, step 10"] == 0


@pytest.mark.parametrize(
    ("scores", "done", "steps", "pairs", "said"),
    [
        ({0: 0, 10: 0.5}, 12, 20, [("b, step 10", "a, step 10")], "Step 10 is the last at which both were evaluated."),
        ({0: 0, 10: 0.5, 20: 0.5}, 20, 20, [("b, step 20", "a, step 20")], "50.0 points behind a, step 20"),
        ({0: 0, 10: 0.5}, 10, 10, [("b, step 10", "a, step 20")], "different numbers of steps"),
        ({0: 0}, 7, 20, [], "b has been evaluated only before its training."),
    ],
)
def test_which_steps_of_two_runs_are_compared(tmp_path, report, scores, done, steps, pairs, said):
    first = trained(tmp_path / "a", {0: 0, 10: 0.2, 20: 1}, done=20)
    printed, rows, _ = report(first, trained(tmp_path / "b", scores, done, steps))
    assert [pair for pair in changes_in(rows) if pair[0][0] != pair[1][0]] == pairs
    assert said in printed


def digests(*values):
    return task_fingerprints("eval.tasks", dict(zip(TASKS, values, strict=True)))


@pytest.mark.parametrize(
    ("other", "tasks", "said"),
    [
        (
            {"changes": {"tasks.grader": "reply_hash"}},
            None,
            "scored differently (the grader of suite: reply_hash against",
        ),
        ({"changes": {"eval.tasks": "suite@grader=mine.py:f"}}, None, "the grader of suite: mine.py:f"),
        ({"tasks": ["else/1"]}, None, "They share no task"),
        ({"fingerprints": digests(*"zzzzzzzz")}, None, "the same only in name"),
        ({"fingerprints": digests(*"aaaaazzz")}, "5", "3 task(s) are left out"),
        ({"tasks": TASKS[:6]}, "6", "the 6 pairs of task and harness that both have scores for, of 8"),
        ({"changes": {"rollout.max_turns": 6}}, "8", "NOT like for like: the settings differ (rollout.max_turns: 6 ag"),
        ({"fingerprints": {"tools.search": "new"}}, "8", "what tools.search names"),
        ({"fingerprints": {"model.tool_syntax": "llama"}}, "8", "what model.tool_syntax names"),
    ],
)
def test_unlike_evaluations_are_said_to_be_so(tmp_path, report, other, tasks, said):
    first = evaluated(tmp_path / "a", 0, fingerprints=digests(*"aaaaaaaa") | {"tools.search": "old"})
    printed, rows, page = report(first, evaluated(tmp_path / "b", 1, **other))
    assert [row["tasks"] for row in rows if row["table"] == "change"] == ([tasks] if tasks else [])
    assert said in printed and said in page.select_one("#comparison").text and any(said in row["row"] for row in rows)
    assert ("not comparable" in printed) == (not tasks)


def test_like_evaluations_get_no_caveat_and_one_run_prints_only_its_file(tmp_path, report):
    free = {"rollout.concurrency": 2, "optimizer.learning_rate": 0.1, "seed": 3, "model.path": "o/m", "model.step": 5}
    runs = evaluated(tmp_path / "a", 0.25), evaluated(tmp_path / "b", 0.5, free, {"model.path": "other"})
    printed, rows, _ = report(*runs)
    assert "The model is 25.0 points ahead of a." in printed and "b (o/m, step 5)" in printed
    assert not [row for row in rows if row["table"] == "notes on the change"]
    assert report(runs[0])[0] == f"Wrote {tmp_path}/out.html\n"


def test_sub_scores_of_evaluations_stay_few_and_stay_text(tmp_path, report):
    def graded(task, correct):
        scores = {"<b>correct\x1b": correct} | {f"={task} check {number}": 1 for number in range(100)}
        return dataclasses.replace(episode(task, BASE, 1), grade=Grade(1, scores))

    first = write_evaluation(tmp_path / "a", [graded("x/1", 1), graded("x/2", 0), graded("y/1", 0)])
    printed, rows, page = report(first, write_evaluation(tmp_path / "b", [episode("x/1", BASE, 1)]))
    assert ["<b>correct?", "33.3", "-"] in [line.split() for line in printed.splitlines()]
    assert "289 more sub-scores" in printed and "Left out: 289 sub-scores" in page.text
    names = [cell.text for cell in page.select(".sub-scores th[title]")]
    assert len(names) == 14 and names[:3] == [f"<b>correct\x1b{suite}" for suite in ("", " on x", " on y")]
    means = {(row["row"], row["column"]): float(row["value"]) for row in rows if row["table"] == "sub-scores"}
    assert (means["<b>correct\x1b", "x"], means["'=y/1 check 99", ""]) == (0.5, 1)


def test_training_has_a_curve_for_each_sub_score_and_task_set(tmp_path, report):
    def row(step):
        sets = {name: {"reward_mean": step / 10, "episodes": 4, "scores": {"correct": 0}} for name in ("gsm", "code")}
        scores = {"correct": 0, "bonus": step / 10} | {f"once {step} {n}": 1 for n in range(5)}
        return {"step": step, "reward_mean": step / 10, "scores": scores, "task_sets": sets}

    run, older = write_config(tmp_path / "run", "train"), trained(tmp_path / "older", {}, done=3)
    write_rows(run / "metrics.jsonl", {"step": 1, "reward_mean": 0.1}, *map(row, (2, 3, 4)))
    _, rows, page = report(run, older)
    titles = [caption.text for caption in page.select(".breakdown figcaption")]
    assert titles[:2] == ["bonus", "correct"] and "Left out: 5 curves" in page.text
    assert titles[12:] == ["Reward on code", "Reward on gsm", "correct on code", "correct on gsm"]
    assert [point.text for point in page.select(".breakdown .by-step title")][:2] == ["20 at step 2", "30 at step 3"]
    assert {"scores/once 4 4", "task_sets/gsm/reward_mean"} <= {row["column"] for row in rows}
    assert not report(older)[2].select(".breakdown")
