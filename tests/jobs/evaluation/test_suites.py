"""Benchmarks through the command line: what is skipped, what a failed judge does, and the behaviour scores."""

import json
import shutil

import pytest

from hs_jax.cli.main import main
from hs_jax.jobs.evaluation.behaviours import BEHAVIOURS
from tests.support import suites
from tests.support.endpoint import completion, serving
from tests.support.suites import judging
from tests.support.tasks import write_task


@pytest.fixture
def evaluate(tmp_path, monkeypatch, bubblewrap):
    monkeypatch.setenv("HS_JAX_CACHE", str(tmp_path / "cache"))
    with serving(lambda body: completion("Done.")) as (url, _):

        def run(tasks, keys=None, harnesses="S0T0O0C0W0"):
            where = [f"--workdir={tmp_path}/run", f"--tasks={tasks}", f"--harnesses={harnesses}"]
            flags = [f"--config.{key}={value}" for key, value in ({"eval.retries": 0} | (keys or {})).items()]
            return main(["eval", f"--endpoint={url}", "--endpoint-model=m", *where, *flags])

        yield run


def read(tmp_path, name):
    text = (tmp_path / "run" / name).read_text()
    return [json.loads(line) for line in text.splitlines()] if name.endswith("l") else json.loads(text)


def test_what_cannot_run_is_listed_and_a_failed_judge_is_no_zero(evaluate, tmp_path, capsys):
    tasks = f"{suites.write_pinchbench(tmp_path / 'pinch')},{write_task(tmp_path / 'own' / 'a').parent}"
    assert evaluate(tasks) == 0
    record, table = read(tmp_path, "tasks.json"), capsys.readouterr().out
    assert {key.removeprefix("pinchbench/task_"): why.split()[2] for key, why in record["skipped"].items()} == {
        "hybrid": "judge",
        "photo": "model",
        "news": "network",
    }
    assert record["categories"] == {"pinchbench/task_code": "memory", "pinchbench/task_sessions": "memory"}
    assert record["order"] == [*record["categories"], "own/a"]
    assert record["suites"]["own"] == {"tasks": 1, "official": True, "deviations": []}
    assert "on 2 task(s), NOT by the official protocol.\n  It covers 2 tasks, and the suite has 147." in table
    assert "Skipped, as it needs the network (set sandbox.network): pinchbench/task_news" in table

    verdicts = iter([(500, "down", {}), {"scores": {}, "total": 0.8}])
    with judging(lambda *_: next(verdicts)) as (keys, _):
        assert evaluate(tasks, keys) == 1
        assert read(tmp_path, "summary.json")["suites"]["pinchbench"]["failures"] == {"judge_error": 1}
        assert [row["reward"] for row in read(tmp_path, "results.jsonl") if "hybrid" in row["task"]] == [None]
        assert evaluate(tasks, keys) == 0
        assert evaluate(tasks, keys | {"judge.model": "another"}) == 2
    assert "judge.model" in capsys.readouterr().err
    pinchbench = read(tmp_path, "summary.json")["suites"]["pinchbench"]
    assert (pinchbench["tasks"], pinchbench["pass_at_1"]["value"]) == (3, pytest.approx(0.25 * 0.8 / 3))


def test_tasks_check_lists_skips_and_a_run_without_any_task_is_refused(evaluate, tmp_path, capsys):
    bench = suites.write_clawgym_bench(tmp_path / "bench")
    assert main(["tasks", "check", str(bench), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [(task["status"], task["reward"]) for task in found["tasks"]] == [("skipped", None), ("ok", 0)]
    assert (found["suites"]["clawgym-bench"]["tasks"], found["suites"]["clawgym-bench"]["official"]) == (1, False)
    assert evaluate(suites.write_jobbench(tmp_path / "job", [{"rubric": "Good", "weight": 1}])) == 2
    assert "No task can run.\nSkipped, as it needs a judge" in capsys.readouterr().err


def test_behaviours_are_labelled_afterwards_and_resume(evaluate, tmp_path, capsys):
    for name in "ab":
        write_task(tmp_path / "own" / name, f"Task {name}")
    tasks, harnesses, is_down = tmp_path / "own", "S0T0O0C0W0,S0T2O0C0W0", True

    def verdict(instructions, evidence):
        opaque = "fn_7c2e" in evidence
        return (
            (500, "", {}) if is_down and opaque and "Task b" in evidence else dict.fromkeys(BEHAVIOURS, 5 - 3 * opaque)
        )

    assert evaluate(tasks, harnesses=harnesses) == 0
    with judging(verdict) as (keys, requests):
        assert evaluate(tasks, keys | {"eval.behaviours": True}, harnesses) == 1
        labels = read(tmp_path, "summary.json")["behaviours"]
        assert (labels["episodes"], labels["unlabelled"]) == (3, 1)
        assert labels["scores"] == dict.fromkeys(BEHAVIOURS, pytest.approx((5 + 2) / 2 / 5))  # Harnesses weigh alike.
        is_down, requests[:] = False, []
        shutil.rmtree(tmp_path / "cache")
        assert evaluate(tasks, keys | {"eval.behaviours": True}, harnesses) == 0
    assert len(requests) == 2  # The check, and the one that was missing.
    assert "Behaviours, model-labelled by stand-in on 4 episode(s)" in capsys.readouterr().out
    rows = read(tmp_path, "behaviours.jsonl")
    assert sorted((row["task"], row["harness"][2:4], row["run"], row["scores"]["state_tracking"]) for row in rows) == [
        (f"own/{name}", level, 0, score) for name in "ab" for level, score in (("T0", 5), ("T2", 2))
    ]
