"""Whole runs with PPO, LoRA, experts, offloading and several updates a step."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import hs_jax
from hs_jax.core.trajectory.tree import token_ids
from hs_jax.jobs.training.learner import Learner
from tests.support.models import torch_logprobs, write_moe
from tests.support.runs import metrics, trained_weights, weights_in

PPO = {"loss.algorithm": "ppo", "rollout.group_size": 1, "train.tasks_per_step": 4, "ppo.critic_learning_rate": 1e-3}
LORA = {"lora.rank": 4, "optimizer.learning_rate": 1e-2}
# A deterministic engine reads its prompts a token at a time.
BIT_FOR_BIT = {"engine.deterministic": True, "harnesses.train": "base", "rollout.max_turns": 1}


def assert_the_export_sampled_the_next_step(workdir, step, out):
    hs_jax.export(workdir, out, step=step)
    calls = next(episode.calls for episode in hs_jax.read_episodes(workdir) if episode.step == step + 1)
    ids, tokens = token_ids(calls, 0), calls[0].tokens
    expected = torch_logprobs(out, ids[: -len(tokens.sampled)], tokens.sampled, temperature=0.8)
    np.testing.assert_allclose(tokens.logprobs, expected, atol=1e-4)


@pytest.mark.ci
def test_ppo_warms_its_critic_up_first_and_resumes_with_it(train, tiny_model, tmp_path):
    changes = PPO | BIT_FOR_BIT | {"ppo.critic_warmup_steps": 1, "train.steps": 3}
    first, second, third = metrics(whole := train(tmp_path / "whole", changes))
    assert (first["gradient_norm"], first["value_mean"], first["explained_variance"]) == (None, 0, 0)
    assert first["critic_gradient_norm"] > 0 < second["gradient_norm"]
    assert second["value_mean"] > 0
    assert all(row["logprob_gap_tokens"] and row["logprob_gap_max"] < 1e-4 for row in (first, second, third))
    np.testing.assert_array_equal(trained_weights(whole, 1), weights_in(tiny_model))

    resumed = train(train(tmp_path / "resumed", changes | {"train.steps": 2}), changes)
    assert metrics(resumed)[-1]["critic_loss"] == third["critic_loss"]
    np.testing.assert_array_equal(trained_weights(resumed), trained_weights(whole))


def test_adapters_reach_the_sampler_and_the_export_and_nothing_else_moves(train, tiny_model, tmp_path):
    workdir = train(tmp_path / "run", LORA | {"lora.targets": "q_proj, down_proj", "loss.kl": 0.1})
    first, second = metrics(workdir)
    assert first["kl"] < 1e-8 < 1e-4 < second["kl"]
    assert second["logprob_gap_max"] < 1e-4
    assert_the_export_sampled_the_next_step(workdir, 1, tmp_path / "out")
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny_model, tmp_path / "out"))
    ranks = {name: np.linalg.matrix_rank(after[name] - before[name], tol=1e-5) for name in before}
    assert {name.split(".")[-2]: rank for name, rank in ranks.items() if rank} == {"q_proj": 4, "down_proj": 4}


@pytest.mark.full
def test_experts_train_with_ppo_and_adapters_and_resume_on_an_expert_axis(train, tmp_path):
    changes = PPO | LORA | {"model.path": str(write_moe(tmp_path / "moe")), "train.minibatches": 2}
    workdir = train(tmp_path / "run", changes | {"train.steps": 1})
    train(workdir, changes | {"train.steps": 3, "mesh.expert": 2, "engine.tensor": 2}, devices=2)
    assert all(row["gradient_norm"] > 0 and row["logprob_gap_max"] < 1e-4 for row in metrics(workdir))
    assert_the_export_sampled_the_next_step(workdir, 2, tmp_path / "out")


@pytest.mark.ci
def test_offloaded_moments_stay_on_the_host_and_change_no_bit(train, tmp_path, monkeypatch):
    changes, kinds, save = BIT_FOR_BIT | {"train.epochs": 2}, set(), Learner.save
    plain = train(tmp_path / "plain", changes)

    def note_and_save(learner, *arguments):
        kinds.update(x.sharding.memory_kind for x in jax.tree.leaves(learner._states["policy"].adam[1:]))
        save(learner, *arguments)

    monkeypatch.setattr(Learner, "save", note_and_save)
    offloaded = changes | {"optimizer.offload": True}
    workdir = train(train(tmp_path / "offloaded", offloaded | {"train.steps": 1}), offloaded)
    assert kinds == {"pinned_host"}
    np.testing.assert_array_equal(trained_weights(workdir), trained_weights(plain))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.minibatches": 3}, "more than the 2 groups"),
        ({"lora.targets": "q_proj,router"}, "name one or more of q_proj"),
        ({"mesh.expert": 2}, "has no experts"),
        ({"mesh.sequence": 3}, "there are 2 device"),
        ({"engine.tensor": 4}, "divides the model's 2 KV heads"),
    ],
)
def test_what_cannot_work_is_refused(train, tmp_path, changes, message):
    with pytest.raises(hs_jax.UserError, match=message):
        train(tmp_path, changes, devices=2)
