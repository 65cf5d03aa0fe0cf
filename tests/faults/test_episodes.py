"""Limits, hangs, Ctrl-C and failures, as an episode and an evaluation meet them."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import threading

import pytest

import hs_jax
from hs_jax.cli.main import main
from hs_jax.core.trajectory.episode import Status
from tests.support.endpoint import completion, serving
from tests.support.processes import children, processes_with, unique_seconds, wait_until
from tests.support.scripted import bash, play
from tests.support.tasks import write_task

SMALL = {"sandbox.memory_mb": 64, "sandbox.processes": 8}
HOG = "python3 -c 'import time; x = b\"x\" * (30 << 20); time.sleep(60)'"
EXCESSES = {
    Status.MEMORY_LIMIT: f"for i in 1 2 3; do {HOG} MARK & done",
    Status.PROCESS_LIMIT: "for i in $(seq 12); do sleep MARK & done",
}


async def waits_for_ever(task, sandbox, transcript):
    await asyncio.gather(sandbox.run(["sleep", task.prompt], seconds=None), asyncio.Event().wait())


@pytest.mark.parametrize("status", EXCESSES)
async def test_past_a_limit_an_episode_is_graded_and_a_checker_gives_0(tiny_model, task, status):
    command = f"{EXCESSES[status].replace('MARK', mark := unique_seconds())}; wait"
    episode = await play(tiny_model, task, [bash(f"echo 42 > answer.txt; {command}")], overrides=SMALL)
    assert (episode.status, episode.reward, processes_with(mark)) == (status, 1, [])

    write_task(task, checker=f"import os; os.system({command!r}); print(1)")
    grade = (await play(tiny_model, task, ["Done."], overrides=SMALL)).grade
    assert (grade.reward, grade.crashed, status in grade.output, processes_with(mark)) == (0, True, True, [])


def test_a_users_grader_that_hangs_gives_0_with_a_warning(audit, task, tmp_path, capsys):
    write_task(task, prompt=(mark := unique_seconds()))
    flags = [f"--config.tasks.grader={__file__}:waits_for_ever", "--config.tasks.grader_seconds=0.3"]
    with serving(lambda body: completion("Done.")) as (url, _):
        assert main(audit(url, tmp_path / "run", *flags)) == 0
    (episode,) = hs_jax.read_episodes(tmp_path / "run")
    assert (episode.reward, episode.grade.crashed, processes_with(mark)) == (0, True, [])
    assert "stopped after tasks.grader_seconds=0.3" in capsys.readouterr().err


def test_an_endpoint_that_hangs_costs_no_score(audit, tmp_path, capsys):
    over = threading.Event()

    def answer(body):
        over.wait(120 * (len(body["messages"]) > 1))
        return completion("OK")

    with serving(answer) as (url, _):
        status = main(audit(url, tmp_path / "run", "--config.endpoint.seconds=2"))
        over.set()
    assert (status, [episode.reward for episode in hs_jax.read_episodes(tmp_path / "run")]) == (1, [None])
    assert "TimeoutError" in capsys.readouterr().err


def test_an_evaluation_stops_when_most_episodes_fail_though_some_do_not(audit, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("hs_jax.jobs.evaluation.collect.MAX_FAILURES", 3)
    answers = itertools.cycle([completion("OK"), (500, "overloaded", {}), (500, "overloaded", {})])
    with serving(lambda body: next(answers)) as (url, _):
        assert main(audit(url, tmp_path / "run", "--runs=20")) == 1
    said = capsys.readouterr().err
    assert "3 of the last 4 episodes failed: 3 engine_error" in said and "overloaded" in said


def test_ctrl_c_in_an_evaluation_keeps_its_episodes_and_ends_its_sandboxes(audit, tmp_path, capsys):
    mark, before, run = unique_seconds(), children(), tmp_path / "run"
    answers = iter([completion("OK")] * 2 + [completion(calls=[("execute_bash", f'{{"command": "sleep {mark}"}}')])])

    def interrupt():
        wait_until(lambda: processes_with(mark))
        os.kill(os.getpid(), signal.SIGINT)

    with serving(lambda body: next(answers, completion("OK"))) as (url, requests):
        threading.Thread(target=interrupt, daemon=True).start()
        assert main(audit(url, run, "--runs=2")) == 130
        assert (processes_with(mark), children() - before) == ([], set())
        assert capsys.readouterr().err.endswith("hs-jax: interrupted.\n")
        requests.clear()
        assert main(audit(url, run, "--runs=2")) == 0
    assert (len(requests), [episode.rollout for episode in hs_jax.read_episodes(run)]) == (2, [0, 1])


def test_ctrl_c_while_the_command_loads_gives_no_traceback():
    program = """
import signal, sys
sys.addaudithook(lambda event, what: event == "import" and what[0] == "pydantic" and signal.raise_signal(signal.SIGINT))
from hs_jax.cli.main import main
sys.exit(main(["design"]))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "hs-jax: interrupted.\n")
