import json
import shutil

import pytest

import hs_jax
from hs_jax.cli.main import main
from hs_jax.workdir.reader import StoredRun

# With one episode in each evaluation, the nth call grades step n.
GRADER = """
from pathlib import Path
from hs_jax import Grade

async def grade(task, sandbox, transcript):
    with Path(__file__).with_name("calls").open("ab") as calls:
        step = calls.tell()
        calls.write(b".")
    return Grade(step / 10, {"correct": [0.1, 0.2, 0.9, 0.3, 0.9, 0.4, 0.5, 0.5, 0.5][step]})
"""


@pytest.fixture
def sft(train, suite, tmp_path):
    (tmp_path / "grader.py").write_text(GRADER)
    (chats := tmp_path / "chats.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
    )
    config = {"sft.data": str(chats), "sft.batch_size": 1, "tasks.grader": f"{tmp_path}/grader.py:grade"}
    config |= {"eval.tasks": str(suite), "eval.limit": 1, "eval.every": 1, "harnesses.heldout": "base"}
    config |= {"checkpoint.best": "correct", "checkpoint.keep": 1, "checkpoint.every": 99, "rollout.max_turns": 1}
    return lambda changes: StoredRun(train(tmp_path / "run", config | changes, command=hs_jax.sft))


def best_of(run):
    return json.loads((run.home / "best.json").read_text())["best"]["step"]


def test_the_best_needs_evaluations_to_choose_among(sft):
    with pytest.raises(hs_jax.UserError, match=r"Set eval\.tasks and eval\.every"):
        sft({"eval.every": 0})


@pytest.mark.ci
def test_a_misspelt_score_is_refused_before_the_first_step(sft, tmp_path):
    with pytest.raises(hs_jax.UserError, match=r"Did you mean correct\? Choose from reward, correct"):
        sft({"checkpoint.best": "corect"})
    assert not StoredRun(tmp_path / "run").has_progress()


@pytest.mark.ci
def test_the_best_outlasts_resumes_and_a_change_of_score_and_can_be_used(sft, tmp_path, capsys):
    assert sft({"train.steps": 3}).kept_steps() == [2, 3]
    assert "The best checkpoint is step 2, with correct 0.9." in capsys.readouterr().out
    run = sft({"train.steps": 5})
    assert (run.kept_steps(), best_of(run)) == ([2, 5], 2)
    run = sft({"train.steps": 6, "checkpoint.best": "reward"})
    assert 2 in run.kept_steps() and best_of(run) == 6
    assert sft({"train.steps": 7, "checkpoint.best": ""}).kept_steps() == [2, 6, 7]

    assert hs_jax.export(run.home, tmp_path / "out", step=2) == 2
    assert main(["eval", f"--model={run}", "--config.model.step=2", "--limit=1", f"--workdir={tmp_path}/eval"]) == 0
    assert [(e.step, e.grade.scores) for e in hs_jax.read_episodes(tmp_path / "eval")] == [(2, {"correct": 0.5})]


@pytest.mark.ci
def test_a_best_step_whose_checkpoint_a_kill_tore_does_not_displace_the_one_before(sft, tmp_path):
    run = sft({"train.steps": 2})
    assert (run.kept_steps(), best_of(run)) == ([1, 2], 2)
    shutil.rmtree(run.checkpoints / "2")
    (tmp_path / "grader.py").write_text(GRADER.replace("0.3, 0.9", "0.0, 0.0"))
    run = sft({"train.steps": 3})
    assert (run.kept_steps(), best_of(run)) == ([1, 3], 1)
