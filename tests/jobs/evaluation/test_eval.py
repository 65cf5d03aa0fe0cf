import collections
import json
import subprocess
import sys
from unittest import mock

import pytest

import hs_jax
from hs_jax.cli.main import main
from tests.support.endpoint import completion, error, serving
from tests.support.tasks import write_task

PLAIN, OPAQUE = "S0T0O0C0W0", "S0T2O0C0W0"


def knows_only_plain_names(body):
    if body["messages"][-1]["role"] == "tool" or len(body["messages"]) == 1:
        return completion("Done.")
    return completion(calls=[("execute_bash", '{"command": "echo 42 > answer.txt"}')])


@pytest.fixture
def command(tmp_path, bubblewrap):
    for name in "abc":
        write_task(tmp_path / "suite" / name, f"Task {name}")

    def words(url, *more):
        where = [f"--workdir={tmp_path}/run", f"--tasks={tmp_path}/suite", f"--harnesses={PLAIN},{OPAQUE}"]
        return ["eval", f"--endpoint={url}", "--endpoint-model=m", "--config.endpoint.retries=0", *where, *more]

    return words


def read(tmp_path, name):
    text = (tmp_path / "run" / name).read_text()
    return [json.loads(line) for line in text.splitlines()] if name.endswith("l") else json.loads(text)


def test_an_audit_finds_the_harness_that_a_model_fails_under(command, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with serving(knows_only_plain_names) as (url, _):
        assert main(command(url, "--runs=2")) == 0
    assert f"Worst harness: {OPAQUE} at 0.0" in capsys.readouterr().out
    rows = read(tmp_path, "results.jsonl")
    assert sorted((r["task"], r["harness"], r["run"], r["status"], r["reward"]) for r in rows) == [
        (f"suite/{task}", harness, run, "completed", harness == PLAIN)
        for task in "abc"
        for harness in (PLAIN, OPAQUE)
        for run in (0, 1)
    ]
    assert read(tmp_path, "summary.json")["pass_hat_k"]["2"]["value"] == 0.5
    (sandbox,) = read(tmp_path, "sandbox.json")["seen"]
    assert sandbox["python"].startswith("3.")
    assert "bash" in sandbox["programs"]
    assert not any("sk-secret" in path.read_text() for path in (tmp_path / "run").rglob("*.json*"))


def test_running_again_does_only_what_is_missing(command, tmp_path):
    with serving(knows_only_plain_names) as (url, requests):
        assert main(command(url, "--limit=2")) == 0
        for name in ("episodes/episodes.jsonl", "results.jsonl"):  # As a kill in mid-write leaves them.
            path = tmp_path / "run" / name
            path.write_text(path.read_text()[:-20])
        requests.clear()
        assert main(command(url)) == 0
        assert len(requests) == 1 + 2 * 3, "the probe, the torn episode and the third task's two"
        assert main(command(url, "--config.rollout.temperature=0.5")) == 2
    assert len(read(tmp_path, "results.jsonl")) == len(list(hs_jax.read_episodes(tmp_path / "run"))) == 6


def test_failures_are_retried_then_shown_apart_and_never_scored(command, tmp_path, capsys):
    tries, failures = collections.Counter(), {"Task a": 2, "Task b": 99}

    def flaky(body):
        prompt = body["messages"][-1]["content"]
        tries[prompt] += 1
        return (500, "down", {}) if tries[prompt] <= failures.get(prompt, 0) else knows_only_plain_names(body)

    with serving(flaky) as (url, _):
        assert main(command(url, f"--harnesses={PLAIN}")) == 1
        assert "Not scored: 1 engine_error" in capsys.readouterr().out
        assert (tries["Task a"], tries["Task b"], read(tmp_path, "summary.json")["pass_at_1"]["value"]) == (3, 3, 1)
        failures.clear()
        assert main(command(url, f"--harnesses={PLAIN}")) == 0
    assert [row["reward"] for row in read(tmp_path, "results.jsonl")] == [1, 1, 1]


def test_lasting_failures_do_not_keep_a_resume_from_new_episodes(command, tmp_path, monkeypatch):
    monkeypatch.setattr("hs_jax.jobs.evaluation.collect.MAX_FAILURES", 2)
    monkeypatch.setattr("hs_jax.jobs.evaluation.collect.AMONG_THE_LAST", 2)
    flags = [f"--harnesses={PLAIN}", "--config.eval.retries=0", "--config.rollout.concurrency=1"]
    with serving(lambda body: (400, "no", {}) if "Task a" in str(body) else completion("Done.")) as (url, _):
        assert [main(command(url, *flags, f"--runs={runs}")) for runs in (2, 3)] == [1, 1]
    assert len(read(tmp_path, "results.jsonl")) == 9


def test_a_dead_endpoint_stops_the_evaluation(command, capsys):
    with serving(lambda body: (401, "who are you", {})) as (url, requests):
        assert main(command(url)) == 2
        assert (len(requests), "$OPENAI_API_KEY" in capsys.readouterr().err) == (1, True)
    with serving(lambda body: completion("OK") if len(body["messages"]) == 1 else (500, "down", {})) as (url, _):
        assert main(command(url, "--runs=50", "--config.eval.retries=0", "--config.rollout.concurrency=4")) == 1
    assert "25 of the last 25 episodes failed: 25 engine_error" in capsys.readouterr().err


def test_an_audit_never_imports_jax(command):
    program = "import sys; from hs_jax.cli.main import main; sys.exit(main() or 'jax' in sys.modules)"
    with serving(knows_only_plain_names) as (url, _):
        assert subprocess.run([sys.executable, "-c", program, *command(url, "--limit=1")]).returncode == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tasks=builtin:test"], "--model"),
        (["--model=nano"], "--tasks"),
        (["--model=nano", "--tasks=builtin:test", "--runs=0"], "eval.runs"),
        (["--model=nano", "--tasks=builtin:test", "--config.model.step=3"], "not a training workdir"),
        (["--endpoint=http://127.0.0.1/v1", "--tasks=builtin:test"], "--endpoint-model"),
    ],
)
def test_a_mistake_exits_2(tmp_path, capsys, flags, message):
    assert main(["eval", f"--workdir={tmp_path}", *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_pool_that_does_not_open_leaves_a_finished_evaluation_as_it_was(command, tmp_path):
    with serving(knows_only_plain_names) as (url, _):
        assert main(command(url, "--limit=1")) == 0
        with mock.patch("hs_jax.jobs.evaluation.run.open_pool", side_effect=hs_jax.UserError("No cluster.")):
            assert main(command(url, "--limit=1", "--runs=4")) == 2
    assert read(tmp_path, "config.json")["config"]["eval"]["runs"] == read(tmp_path, "summary.json")["runs"] == 1


@pytest.mark.ci
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (error(400, "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens)."), "token_limit"),
        (completion("First, take", finish="content_filter"), "refused"),
    ],
)
def test_what_a_model_provokes_in_its_server_is_scored(command, tmp_path, ending, status):
    with serving(lambda body: ending if len(body["messages"]) > 2 else knows_only_plain_names(body)) as (url, _):
        assert main(command(url, "--limit=1", f"--harnesses={PLAIN}")) == 0
    assert [(row["status"], row["reward"]) for row in read(tmp_path, "results.jsonl")] == [(status, 1)]
