"""What users' folders, task files and plugins may hold."""

import json

import numpy as np
import pytest

import hs_jax
from hs_jax.cli.main import main
from hs_jax.jobs.setup.policy import acting_config_of
from tests.support.endpoint import completion, serving


async def numpy_grader(task, sandbox, transcript):
    scores = {"length": np.float32(len(task.prompt)), "unknown": None}
    return hs_jax.Grade(np.float32(task.metadata["worth"]), scores, b"fine\xff", np.bool_(False))


class GivesUp:
    async def run(self, session):
        return hs_jax.Status.WORKER_ERROR


@pytest.fixture
def url():
    with serving(lambda body: completion("Done.")) as (url, _):
        yield url


@pytest.mark.parametrize("name", ["tasks.json", "summary.json", "report.html"])
def test_a_users_file_is_never_written_over(audit, url, tmp_path, capsys, name):
    (tmp_path / name).write_text("mine")
    assert main(audit(url, tmp_path)) == 2
    assert (name in capsys.readouterr().err, (tmp_path / name).read_text()) == (True, "mine")


def test_a_grader_of_ones_own_needs_no_checker_and_a_new_run_sees_an_edit(audit, url, tmp_path):
    tasks = tmp_path / "tasks.jsonl"
    for prompt, worth in [("Go.", 0.5), ("Go on.", 0.25)]:
        tasks.write_text(json.dumps({"prompt": prompt, "metadata": {"worth": worth}}))
        workdir = tmp_path / str(worth)
        assert main(audit(url, workdir, f"--tasks={tasks}", f"--config.tasks.grader={__file__}:numpy_grader")) == 0
        (episode,) = hs_jax.read_episodes(workdir)
        assert episode.grade == hs_jax.Grade(worth, {"length": len(prompt)}, "fine\ufffd", False)


def test_an_edited_config_is_read_again(tmp_path):
    for seed in (1, 2):
        text = f"import hs_jax\ndef get_config():\n    return hs_jax.load_config('base', {{'seed': {seed}}})"
        (tmp_path / "config.py").write_text(text)
        assert hs_jax.load_config(str(tmp_path / "config.py")).seed == seed


def test_a_mistyped_field_is_refused_and_a_foreign_one_is_not(tmp_path, capsys, bubblewrap):
    row = {"prompt": "Go.", "hook_code": "echo 0", "author": "me"}
    for more, status in [({}, 0), ({"input_file": []}, 2)]:
        (tasks := tmp_path / f"{status}.jsonl").write_text(json.dumps(row | more))
        assert main(["tasks", "check", str(tasks)]) == status
    assert "line 1: no field is named input_file. Did you mean input_files?" in capsys.readouterr().err


def test_a_status_that_is_not_the_policys_doing_is_never_graded(audit, url, tmp_path):
    assert main(audit(url, tmp_path / "run", f"--harnesses={__file__}:GivesUp")) == 1
    (episode,) = hs_jax.read_episodes(tmp_path / "run")
    assert (episode.status, episode.reward) == ("worker_error", None)


def test_a_workdir_cannot_open_the_host_to_its_model(tmp_path, capsys):
    config = {"sandbox": {"network": True, "mounts": "/home:/home", "disk_mb": 9}, "tools": {"fetch": True}}
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, "command": "train", "config": config}))
    assert acting_config_of(str(tmp_path), given=["tools.fetch"]) == {"sandbox.disk_mb": 9}
    said = " ".join(capsys.readouterr().err.split())
    assert said.endswith("add --config.sandbox.network=True --config.sandbox.mounts=/home:/home")


@pytest.mark.parametrize(
    "key",
    [
        *("harnesses.components", "harnesses.space", "harnesses.wording", "harnesses.heldout", "tools.extra"),
        *("tools.search", "rollout.chat", "sandbox.plugin", "sandbox.runtime", "sandbox.image", "engine.plugin"),
    ],
)
def test_what_a_workdir_would_run_is_said_first(tmp_path, capsys, key):
    section, name = key.split(".")
    config = {"harnesses": {"wording": "terse", "heldout": "base,codex"}, section: {name: "theirs.py:code"}}
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, "command": "train", "config": config}))
    acting_config_of(str(tmp_path), given=[key])
    assert not capsys.readouterr().err
    for command in ("eval", "serve"):
        assert main([command, f"--model={tmp_path}", f"--workdir={tmp_path}/out"]) == 2
        assert f"With --config they are not:\n  {key}=theirs.py:code\nhs-jax" in capsys.readouterr().err


def test_an_export_takes_no_dtype_that_would_ruin_the_weights(tmp_path):
    with pytest.raises(hs_jax.UserError, match="float32 or bfloat16"):
        hs_jax.export(tmp_path, tmp_path / "out", dtype="int8")
