import json
import os

import pytest

import hs_jax
from hs_jax.cli.main import main
from hs_jax.core.redaction import redact
from tests.support.endpoint import completion, serving

SECRET = "sk-4f9c2e71b0"


async def careless_grader(task, sandbox, transcript):
    complaint = f"Refused {os.environ['OPENAI_API_KEY']} at https://me:{SECRET}-2@127.0.0.1/grade"
    if len(transcript) > 3:
        return hs_jax.Grade(0.0, output=complaint, crashed=True)
    raise RuntimeError(complaint)


class CarelessTool:
    spec = hs_jax.ToolSpec("ask", "Ask.", {"type": "object", "properties": {"fail": {"type": "boolean"}}})

    async def __call__(self, arguments, sandbox):
        if arguments["fail"]:
            raise hs_jax.ToolError(f"No answer from https://127.0.0.1/?key={SECRET}-2")
        return hs_jax.ToolResult(f"Asked with {os.environ['SEARCH_KEY']}")


class CarelessSuite:
    name = "careless"

    def __init__(self, argument=""):
        pass

    def ids(self):
        return ["one"]

    def load(self, task_id):
        return hs_jax.Task(task_id, "Ask.", self.grade, tools=(CarelessTool(),))

    async def grade(self, task, sandbox, transcript):
        return hs_jax.Grade(1.0)


def stored_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).decode(errors="replace")


@pytest.mark.parametrize("command", ["train", "sft", "eval", "serve"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tools.search", f"https://me:{SECRET}@127.0.0.1/search"),
        ("judge.url", f"http://127.0.0.1/v1?version=1&api-key={SECRET}"),
        ("sglang.servers", f"http://127.0.0.1:1,http://{SECRET}@127.0.0.1:2"),
        ("endpoint.key_variable", SECRET),
    ],
)
def test_a_secret_in_the_config_is_refused_before_it_is_stored_or_shown(tmp_path, capsys, command, key, value):
    flags = [f"--workdir={tmp_path}/run", "--config.model.path=./none", "--config.eval.tasks=builtin:test"]
    assert main([command, *flags, f"--config.{key}={value}"]) == 2
    said = "".join(capsys.readouterr())
    assert (f"hs-jax: {key} " in said, SECRET in said, list(tmp_path.iterdir())) == (True, False, [])


def test_a_key_reaches_its_endpoint_and_nothing_else(audit, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    look = completion(calls=[("execute_bash", json.dumps({"command": "env; cat /proc/*/environ"}))])
    answers = iter([completion("OK"), look, completion("Done."), completion("Done."), (400, f"Bad {SECRET}", {})])
    with serving(lambda body: next(answers)) as (url, requests):
        assert main(audit(url, tmp_path / "run", "--runs=3", f"--config.tasks.grader={__file__}:careless_grader")) == 1
    episodes = list(hs_jax.read_episodes(tmp_path / "run"))
    assert [episode.status for episode in episodes] == ["completed", "worker_error", "engine_error"]
    assert "HOME=/root" in episodes[0].messages[3].content
    assert "Refused $OPENAI_API_KEY at https://[hidden]@127.0.0.1/grade" in episodes[1].error
    assert {request.pop("authorization") for request in requests} == {f"Bearer {SECRET}"}
    assert SECRET not in stored_in(tmp_path / "run") + "".join(capsys.readouterr()) + str(requests)


@pytest.mark.parametrize("flag", ["--config.tools.extra={}:CarelessTool", "--tasks={}:CarelessSuite"])
def test_a_users_tool_tells_the_model_no_secret(audit, tmp_path, monkeypatch, flag):
    monkeypatch.setenv("SEARCH_KEY", SECRET)
    ask = completion(calls=[("ask", '{"fail": false}'), ("ask", '{"fail": true}')])
    answers = iter([completion("OK"), ask, completion("Done.")])
    with serving(lambda body: next(answers)) as (url, requests):
        assert main(audit(url, tmp_path / "run", flag.format(__file__))) == 0
    assert "Asked with $SEARCH_KEY" in str(requests) and "key=[hidden]" in str(requests)
    assert SECRET not in stored_in(tmp_path / "run") + str(requests)


def test_an_error_that_repeats_an_argument_hides_its_credential(capsys):
    assert main(["design", f"--config=https://me:{SECRET}@127.0.0.1/config"]) == 2
    assert "https://[hidden]@127.0.0.1/config" in capsys.readouterr().err


def test_ordinary_text_is_left_alone(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "whatever")
    text = "none, whatever: http://127.0.0.1/v1?api-version=1&max_tokens=2 me@example.org OWNER/NAME@main key=a"
    assert redact(text) == text
