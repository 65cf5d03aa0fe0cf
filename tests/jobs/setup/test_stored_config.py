"""What commands take over from a workdir's config."""

import dataclasses
import sys
from pathlib import Path

import pytest

import hs_jax
from hs_jax.cli.main import main
from hs_jax.core.config import settings_of
from hs_jax.jobs.setup.resume import training_config
from hs_jax.workdir.layout import RunRecord
from hs_jax.workdir.writer import Workdir
from tests.support.endpoint import completion, serving


@pytest.fixture
def store(tmp_path):
    def write(overrides, command="train"):
        record = RunRecord.of(command, settings_of(hs_jax.load_config("base", overrides)), {})
        Workdir(tmp_path / "run").write_record(dataclasses.replace(record, directory=str(tmp_path)))
        return str(tmp_path / "run")

    return write


def config_of(workdir, overrides=None, name=None):
    with training_config("train", name, overrides or {}, workdir) as (config, _):
        return config


def test_flags_go_on_top_of_the_stored_config_unless_they_make_a_whole_one(store, capsys):
    run = store({"model.path": "nano", "tasks.train": "builtin:train", "tasks.grader": "reply_hash", "seed": 7})
    config = config_of(run, {"train.steps": "9"})
    assert (config.seed, config.model.path, config.train.steps) == (7, "nano", 9)
    assert not capsys.readouterr().err
    assert config_of(run, name="base").seed == config_of(run, {"model.path": "a", "tasks.train": "b"}).seed == 0


def test_a_run_of_the_first_release_gives_its_config():
    stored = Path(__file__).parents[2] / "release/stored_v1/run"
    assert config_of(str(stored)).loss.algorithm == "ppo"


def test_a_workdir_without_such_a_run_is_refused(store, tmp_path, capsys):
    assert main(["train", f"--workdir={tmp_path}/typo"]) == main(["train", f"--workdir={store({}, 'sft')}"]) == 2
    said = capsys.readouterr().err
    assert "typo holds no run to resume" in said and "belongs to `hs-jax sft`" in said


@pytest.mark.parametrize(
    "key",
    [
        *("sandbox.network", "sandbox.mounts", "tools.fetch", "rollout.ray"),
        *("sglang.servers", "sglang.exports", "judge.url", "judge.key_variable"),
    ],
)
def test_access_must_be_granted_again(store, key):
    run = store({key: "True"})
    with pytest.raises(hs_jax.UserError, match=f"add --config.{key}=True$"):
        config_of(run)
    assert str(config_of(run, {key: "True"})[key]) == "True"


@pytest.mark.parametrize(
    "key", ["tasks.grader", "tasks.train", "eval.tasks", "harnesses.train", "schedule.plugin", "tools.extra"]
)
def test_stored_code_is_announced(store, capsys, key):
    config_of(store({key: "theirs.py:code"}))
    assert f"With --config they are not:\n  {key}=theirs.py:code\n" in capsys.readouterr().err


def test_relative_paths_start_where_they_did_but_imports_do_not(store, tmp_path, monkeypatch):
    for name in ("mine.py", "elsewhere/mine.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    run = store({"tasks.grader": "mine.py:reward"})
    monkeypatch.chdir(here := tmp_path / "elsewhere")
    monkeypatch.syspath_prepend("")
    with training_config("train", None, {}, "../run") as (_, workdir):
        assert (Path.cwd(), workdir, sys.path[0]) == (tmp_path, run, str(here))
    assert (Path.cwd(), sys.path[0]) == (here, "")
    with pytest.raises(hs_jax.UserError, match=r"Make mine\.py in eval\.tasks absolute"):
        config_of(run, {"eval.tasks": "mine.py:Suite"})
    with training_config("train", None, {}, store({"model.path": "nano"})):
        assert Path.cwd() == here


@pytest.fixture
def evaluated(monkeypatch, tmp_path):
    """The config with which `hs-jax eval` would run."""

    def stop(config, workdir):
        raise SystemExit(config)

    def config_for(*words):
        monkeypatch.setattr("hs_jax.jobs.evaluation.run.evaluate", stop)
        with pytest.raises(SystemExit) as stopped:
            main(["eval", f"--workdir={tmp_path}/eval", *words])
        return stopped.value.code

    return config_for


def test_eval_takes_the_runs_grader_and_tasks_and_says_so(store, evaluated, capsys):
    model = "--model=" + store({"tasks.grader": "mine.py:reward", "eval.tasks": "test.jsonl"})
    config, said = evaluated(model), capsys.readouterr().err
    assert (config.tasks.grader, config.eval.tasks) == ("mine.py:reward", "test.jsonl")
    assert "own graders, add --config.tasks.grader=\n" in said
    assert said.endswith("they are not:\n  tasks.grader=mine.py:reward\n  eval.tasks=test.jsonl\n")
    config = evaluated(model, "--tasks=builtin:test", "--config.tasks.grader=")
    assert (config.tasks.grader, config.eval.tasks, capsys.readouterr().err) == ("", "builtin:test", "")


def test_a_server_takes_no_grader(store, monkeypatch, capsys):
    served = []
    monkeypatch.setattr("hs_jax.jobs.serving.run.serve", lambda settings, *_: served.append(settings.tasks.grader))
    assert main(["serve", f"--model={store({'tasks.grader': 'mine.py:reward'})}", "--workdir=unused"]) == 0
    assert served == [""] and not capsys.readouterr().err


def test_an_evaluation_that_began_with_the_tasks_own_graders_keeps_them(store, evaluated, tmp_path, bubblewrap):
    protocol = ["--tasks=builtin:test", "--limit=1", "--harnesses=base"]
    with serving(lambda body: completion("Done.")) as (url, _):
        assert main(["eval", f"--endpoint={url}", "--endpoint-model=m", f"--workdir={tmp_path}/eval", *protocol]) == 0
    assert evaluated(f"--model={store({'tasks.grader': 'reply_hash'})}", *protocol).tasks.grader == ""
