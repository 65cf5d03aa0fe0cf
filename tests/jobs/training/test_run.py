import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hs_jax
from hs_jax.cli.main import main
from hs_jax.core.errors import EngineError
from hs_jax.core.trajectory.tree import token_ids
from hs_jax.learning.sampler.engine import JaxEngine
from hs_jax.workdir.writer import Workdir
from tests.support.models import our_logits, torch_logits, torch_logprobs, write_model
from tests.support.runs import metrics, trained_weights, weights_in
from tests.support.tasks import write_task


@pytest.fixture(scope="module")
def finished(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished") / "run")


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_every_step_has_a_gradient_and_no_gap_over_all_sampled_tokens(finished, tiny_model):
    rows = metrics(finished)
    assert [row["step"] for row in rows] == [1, 2]
    for row in rows:
        assert row["gradient_norm"] > 0
        assert row["logprob_gap_max"] < 1e-4
        assert row["logprob_gap_tokens"] == row["tokens_sampled"] > 0
        assert row["sharing_ratio"] > 1.5
        assert sum(harness["episodes"] for harness in row["harnesses"].values()) == 4
    assert np.abs(trained_weights(finished) - weights_in(tiny_model)).max() > 1e-3


def test_tensorboard_reads_the_events(finished):
    events = EventAccumulator(str(finished / "tensorboard")).Reload()
    assert [e.value for e in events.Scalars("reward_mean")] == pytest.approx(
        [r["reward_mean"] for r in metrics(finished)]
    )


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.ci)])
def test_an_exported_step_is_the_model_that_sampled_the_next(train, brief_model, tmp_path, tied):
    source = write_model(tmp_path / "source", tie_word_embeddings=tied)
    shutil.copy(brief_model / "chat_template.jinja", source)
    workdir = train(tmp_path / "run", {"model.path": str(source)})
    shutil.rmtree(source)
    assert main(["export", str(workdir), str(tmp_path / "out"), "--step=1"]) == 0
    calls = list(hs_jax.read_episodes(workdir))[-1].calls
    ids, tokens = token_ids(calls, 1), calls[1].tokens
    assert tokens.weight_version == 1
    expected = torch_logprobs(tmp_path / "out", ids[: -len(tokens.sampled)], tokens.sampled, temperature=0.8)
    np.testing.assert_allclose(tokens.logprobs, expected, atol=1e-4)
    np.testing.assert_allclose(
        our_logits(tmp_path / "out", ids[:128]), torch_logits(tmp_path / "out", ids[:128]), atol=1e-4
    )


@pytest.mark.ci
def test_steps_can_be_raised_on_another_mesh_after_a_torn_log_line(train, copy):
    with (copy / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3, "rew')
    train(copy, {"train.steps": 4, "mesh.data": 2, "mesh.tensor": 2, "checkpoint.keep": 2}, devices=8)
    assert [row["step"] for row in metrics(copy)] == [1, 2, 3, 4]
    assert all(row["logprob_gap_max"] < 1e-4 for row in metrics(copy))
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["3", "4"]


def test_a_finished_run_is_left_alone(train, copy, finished):
    assert metrics(train(copy)) == metrics(finished)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1, "train.steps": 9}, "seed was 0 and is now 1"),
        ({"optimizer.learning_rate": 0.5}, "optimizer.learning_rate"),
        ({"train.steps": 1}, "already at step 2"),
    ],
)
def test_a_change_that_matters_is_refused_by_name(train, copy, finished, changes, message):
    with pytest.raises(hs_jax.UserError, match=message):
        train(copy, changes)
    assert (copy / "config.json").read_text() == (finished / "config.json").read_text()


def test_edited_tasks_are_refused(train, copy, suite, tmp_path):
    edited = shutil.copytree(suite, tmp_path / suite.name)
    train(copy, {"tasks.train": str(edited)})  # Moving them is fine.
    write_task(edited / "task0", "Something else.")
    with pytest.raises(hs_jax.UserError, match=r"tasks\.train"):
        train(copy, {"tasks.train": str(edited)})


def test_two_live_runs_cannot_share_a_workdir(train, copy):
    with Workdir(copy).lock(), pytest.raises(hs_jax.UserError, match="Another run"):
        train(copy)


def test_a_folder_of_the_users_own_is_not_overwritten(train, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(hs_jax.UserError, match="no run's workdir"):
        train(tmp_path)


def test_export_names_the_kept_steps_and_overwrites_nothing(finished, tmp_path):
    with pytest.raises(hs_jax.UserError, match="has steps 1, 2"):
        hs_jax.export(finished, tmp_path, step=5)
    (tmp_path / "mine").touch()
    with pytest.raises(hs_jax.UserError, match="not empty"):
        hs_jax.export(finished, tmp_path)


@pytest.mark.ci
def test_the_kl_term_starts_at_zero_and_grows(train, tmp_path):
    first, second = metrics(train(tmp_path, {"loss.kl": 0.1, "loss.entropy": 0.01}))
    assert first["kl"] < 1e-8 < 1e-5 < second["kl"]


def test_a_run_without_gradient_and_with_overlap_says_so(train, tmp_path, capsys):
    train(tmp_path, {"tasks.grader": "", "train.steps": 3, "harnesses.train": "base,S0T0O0C1W2"})
    said = capsys.readouterr().err
    assert "1 of the 18 held-out harnesses are also trained on" in said
    assert "No policy gradient for 3 steps, as most replies are cut off: raise rollout.max_new_tokens." in said
    assert all(row["logprob_gap_tokens"] > 0 and row["groups_all_fail"] == 2 for row in metrics(tmp_path))


def test_a_gradient_that_is_not_finite_is_skipped_loudly(train, tiny_model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        "hs_jax.learning.update.batch.group_advantages", lambda rewards, *_, **__: np.full(len(rewards), np.inf)
    )
    workdir = train(tmp_path / "run", {"train.steps": 1})
    assert "SKIPPED" in capsys.readouterr().err
    np.testing.assert_array_equal(trained_weights(workdir), weights_in(tiny_model))


def test_a_run_in_which_nothing_works_stops_and_says_why(train, tmp_path):
    with pytest.raises(hs_jax.UserError, match="max_prompt_tokens"):
        train(tmp_path, {"rollout.max_prompt_tokens": 50})


def test_a_run_that_loses_its_engine_keeps_the_step_that_it_trained(train, tmp_path, monkeypatch):
    publish = JaxEngine.publish

    def only_once(engine, weights, version):
        if version:
            raise EngineError("No server is ready.")
        publish(engine, weights, version)

    monkeypatch.setattr(JaxEngine, "publish", only_once)
    with pytest.raises(EngineError):
        train(tmp_path, {"checkpoint.every": 9})
    assert Workdir(tmp_path).kept_steps() == [row["step"] for row in metrics(tmp_path)] == [1]
