"""Slips in a first suite, grader or tool. Each is named, and none passes for a reward of 0."""

import asyncio

import pytest

import hs_jax
from hs_jax.cli.main import main
from tests.support.endpoint import completion, serving
from tests.support.plugins import EchoEngine
from tests.support.tasks import write_task


class SaysPlainText:
    spec = hs_jax.ToolSpec("say", "Say it.", {"type": "object", "properties": {}})

    async def __call__(self, arguments, sandbox):
        return "text"


async def fine(task, sandbox, transcript):
    return hs_jax.Grade(0.0)


async def runs_a_string(task, sandbox, transcript):
    return hs_jax.Grade((await sandbox.run("ls -l", seconds=10)).exit_code == 0)


async def returns_a_number(task, sandbox, transcript):
    return 1.0


class Slips:
    name = "slips"

    def __init__(self, slip):
        self.slip = slip

    def ids(self):
        return ["a"]

    def load(self, task_id):
        parts = {
            "string": {"grader": runs_a_string},
            "number": {"grader": returns_a_number},
            "text": {"files": (hs_jax.File("a.txt", "text"),)},
            "folder": {"files": (hs_jax.File("a/", b"text"),)},
            "limit": {"max_seconds": None},
            "class": {"tools": (SaysPlainText,)},
            "result": {"tools": (SaysPlainText(),)},
        }
        return hs_jax.Task(task_id, "Go.", **{"grader": fine} | parts[self.slip])


@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        ("string", """["sh", "-c", 'ls -l']"""),
        ("number", "must return hs_jax.Grade(reward), and returned 1.0"),
        ("text", "content must be bytes"),
        ("folder", "a/ is a folder"),
        ("limit", "max_seconds must be a number above 0"),
        ("class", "tools must be instances"),
    ],
)
def test_a_check_names_the_slip(slip, advice, bubblewrap, capsys):
    assert main(["tasks", "check", f"{__file__}:Slips:{slip}"]) == 2
    assert advice in capsys.readouterr().err


def test_a_tool_that_returns_plain_text_is_named(audit, tmp_path, capsys):
    with serving(lambda body: completion(calls=[("say", "{}")])) as (url, _):
        assert main(audit(url, tmp_path / "run", f"--tasks={__file__}:Slips:result")) == 1
    assert "The tool say must return hs_jax.ToolResult" in capsys.readouterr().err


def test_a_check_says_that_it_ran_no_solution(bubblewrap, capsys):
    assert main(["tasks", "check", f"{__file__}:Slips:result"]) == 0
    assert "No reference solution was run" in capsys.readouterr().out


def test_a_python_file_without_a_name_is_not_read_as_json(capsys):
    assert main(["tasks", "check", __file__]) == 2
    assert f"{__file__}:MySuite" in capsys.readouterr().err


def test_a_checker_that_prints_no_score_is_told_what_one_is(tmp_path, bubblewrap, capsys):
    task = write_task(tmp_path / "a")
    (task / "reward/check.py").write_text("print({'correct': 1})")
    assert main(["tasks", "check", str(task)]) == 1
    assert "That is no score. Print one JSON value" in capsys.readouterr().err


class Silent(EchoEngine):
    async def generate(self, request):
        await asyncio.Future()


@pytest.mark.ci
def test_an_engine_that_never_answers_is_named(tiny_model, task, tmp_path, capsys):
    what = [f"--model={tiny_model}", f"--tasks={task}", "--harnesses=base", f"--workdir={tmp_path}/run"]
    assert main(["eval", *what, f"--config.engine.plugin={__file__}:Silent", "--config.engine.seconds=0.01"]) == 1
    assert "engine_error: engine.plugin gave no sample within engine.seconds=0.01" in capsys.readouterr().err
