import functools
import json
import shutil

import numpy as np
import pytest

import hs_jax
from hs_jax.cli.main import main
from hs_jax.core.config import settings_of
from hs_jax.workdir.layout import RunRecord
from hs_jax.workdir.writer import Workdir
from tests.support.runs import metrics, trained_weights

change = functools.partial(hs_jax.train, change=True)


def refusal(folder, overrides, command="train", **options):
    stored, new = (RunRecord.of(command, settings_of(hs_jax.load_config("base", o)), {}) for o in ({}, overrides))
    (workdir := Workdir(folder)).write_record(stored)
    workdir.metrics.write_text("{}\n")
    with pytest.raises(hs_jax.UserError) as error:
        workdir.check_same_run(new, **options)
    return str(error.value)


def test_a_refusal_names_the_flag_only_where_it_would_help(tmp_path):
    assert "new optimizer.learning_rate, add --change" in refusal(tmp_path, {"optimizer.learning_rate": 1})
    assert "--change" not in refusal(tmp_path, {"seed": 1})
    assert "--change" not in refusal(tmp_path, {"rollout.max_turns": 1}, "eval", change=True)


@pytest.mark.parametrize("key", ["seed", "lora.rank", "train.tasks_per_step", "train.staleness", "sft.batch_size"])
def test_the_flag_changes_nothing_that_a_checkpoint_depends_on(tmp_path, key):
    message = refusal(tmp_path, {key: 3, "loss.kl": 1}, change=True)
    assert f"{key} was" in message and "loss.kl" not in message


@pytest.mark.ci
def test_a_new_learning_rate_scales_the_update_and_stays(train, brief_model, tmp_path, capsys, monkeypatch):
    (chats := tmp_path / "chats.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
    )
    monkeypatch.chdir(tmp_path)
    config = {"sft.data": chats.name, "sft.batch_size": 1, "train.steps": 1, "model.path": "model"}
    shutil.copytree(brief_model, "model")
    run = train(tmp_path / "run", config, command=hs_jax.sft)
    same = train(shutil.copytree(run, tmp_path / "same"), config | {"train.steps": 2}, command=hs_jax.sft)

    def alone(*flags):
        statuses = []
        train(run, command=lambda *_: statuses.append(main(["sft", "--workdir=../run", *flags])))
        return statuses[0], capsys.readouterr().err

    monkeypatch.chdir(same)
    lower = "--config.optimizer.learning_rate=1e-4"
    status, said = alone(lower, "--config.train.steps=2")
    assert status == 2 and "add --change" in said
    status, said = alone(lower, "--change")
    assert status == 2 and "would change nothing" in said
    assert alone(lower, "--change", "--config.train.steps=2")[0] == 0
    before = trained_weights(run, 1)
    np.testing.assert_allclose(10 * (trained_weights(run, 2) - before), trained_weights(same) - before, atol=2e-6)

    status, said = alone("--config.train.steps=3")
    assert status == 0 and "From step 2 on, optimizer.learning_rate is 0.0001. It was 0.001." in said
    assert [row["learning_rate"] for row in metrics(run)] == pytest.approx([1e-3, 1e-4, 1e-4])
    recorded = json.loads((run / "config.json").read_text())["changes"]
    assert recorded == [{"step": 1, "key": "optimizer.learning_rate", "old": 1e-3, "new": 1e-4}]


@pytest.mark.ci
def test_new_limits_reach_the_episodes_and_no_evaluation_mixes_them(train, suite, tmp_path):
    def longest(folder):
        return max(len(call.tokens.sampled) for episode in hs_jax.read_episodes(folder) for call in episode.calls)

    config = {"eval.tasks": str(suite), "eval.limit": 1, "harnesses.heldout": "base"}
    run = train(tmp_path / "run", config | {"train.steps": 1})
    limits = {"rollout.max_new_tokens": 3, "rollout.group_size": 3, "tasks.grader_seconds": 9}
    train(run, config | limits, command=change)
    assert [row["episodes"] for row in metrics(run)] == [4, 6] and longest(run / "episodes/step_000002.jsonl") == 3
    assert {folder.name[-1]: longest(folder) for folder in run.glob("eval/step_*")} == {"0": 3, "2": 3}
    assert {folder.name[-1]: longest(folder) for folder in run.glob("eval/before_change_1/*")} == {"0": 6, "1": 6}
