"""Whole runs of a tiny Qwen3.5, under its real chat template."""

import functools
import shutil
from unittest import mock

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

import hs_jax
from hs_jax.acting.rollout.pool import LocalPool
from hs_jax.core.trajectory.routes import unpack_routes
from hs_jax.jobs.evaluation.collect import collect
from hs_jax.jobs.setup.preflight import prepare_arena
from hs_jax.jobs.training.learner import Learner
from hs_jax.nano import blank
from hs_jax.nano.teacher import Teacher
from hs_jax.workdir.layout import EPISODE_LOG, Cell
from tests.support.models import torch_logits, write_qwen3_5
from tests.support.runs import BRIEF, metrics, short_run, trained_weights, using_devices
from tests.support.scripted import settings_with

# So few tasks can be learned by heart. To copy any word, a model from random weights needs far longer.
ARMS, TASKS = "S0T0O0C0W0,S1T1O1C0W0", "builtin:train:copy:size=8"
SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.04,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
SFT = {"sft.min_reward": 0.0, "train.steps": 200, "optimizer.decay_steps": 200, "optimizer.warmup_steps": 20}
SFT |= {"optimizer.learning_rate": 3e-3, "sft.batch_size": 16, "checkpoint.every": 200, "model.thinking": False}
SFT |= {"model.remat": "none", "train.row_tokens": 1024, "harnesses.wording": "terse"}
RL = {"harnesses.train": ARMS, "harnesses.wording": "terse", "model.thinking": False, "eval.tasks": ""}
RL |= {"tasks.train": TASKS, "bandit.warmup_steps": 4, "rollout.max_new_tokens": 48}
RL |= {"train.steps": 16, "engine.deterministic": True}


def taught_model(folder):
    """From random weights to a model that imitates a careless teacher. Its tokenizer is fitted as nano's is."""
    settings = settings_with({"harnesses.wording": "terse", "rollout.concurrency": 8})
    arena = prepare_arena(settings, None, "tasks.train", TASKS, ARMS)
    cells = [Cell(task, harness, run) for task in arena.tasks for harness in arena.harnesses for run in range(24)]
    (data := folder / "demonstrations").mkdir()
    collect(cells, arena.environment, LocalPool(Teacher(flawed=True)), data, seed=0, retries=2)
    log = data / EPISODE_LOG
    log.write_text("".join(sorted(log.read_text().splitlines(keepends=True))))  # They came as they finished.
    # With a vision tower, transformers would split the text into words first, and prompts would be four times as long.
    write = functools.partial(write_qwen3_5, kind="qwen3_5_text", **SHAPE)
    tokenizer = blank._fit_tokenizer(blank._texts(hs_jax.read_episodes(data), write(folder / "unfitted")))
    start = write(folder / "start", eos_token_id=tokenizer.token_to_id("<|im_end|>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>").save_pretrained(start)
    hs_jax.sft(hs_jax.load_config("base", SFT | {"model.path": str(start), "sft.data": str(log)}), folder / "sft")
    return folder / "sft"


@pytest.mark.full
def test_it_learns_through_xml_calls_under_the_bandit_and_resumes_bit_for_bit(tmp_path, bubblewrap, optimised):
    whole, broken, update = tmp_path / "whole", tmp_path / "broken", Learner.train
    with using_devices(1):
        config = hs_jax.load_config("quickstart_bandit", RL | {"model.path": str(taught_model(tmp_path))})
        hs_jax.train(config, whole)
        crash = mock.patch.object(Learner, "train", lambda self, step, b: update(self, step, b) if step < 8 else 1 / 0)
        with crash, pytest.raises(ZeroDivisionError):
            hs_jax.train(config, broken)
        hs_jax.train(config, broken)

    rows = metrics(whole)
    rewards = [row["reward_mean"] for row in rows]
    print(f"reward {np.mean(rewards[:4]):.2f} to {np.mean(rewards[-4:]):.2f}")
    assert np.mean(rewards[-4:]) > np.mean(rewards[:4]) + 0.2
    assert max(row["logprob_gap_max"] or 0 for row in rows) < 1e-3
    assert len({row["arm_probabilities"]["S0T0O0C0W0"] for row in rows}) > 10

    solved = [episode for episode in hs_jax.read_episodes(whole) if episode.reward]
    assert {episode.harness for episode in solved} == set(ARMS.split(","))
    decode = transformers.AutoTokenizer.from_pretrained(whole / "model").decode
    assert all("<function=" in "".join(decode(call.tokens.sampled) for call in episode.calls) for episode in solved)

    assert [e.calls for e in hs_jax.read_episodes(broken)] == [e.calls for e in hs_jax.read_episodes(whole)]
    assert trained_weights(broken).tobytes() == trained_weights(whole).tobytes()


@pytest.mark.ci
def test_ppo_with_adapters_replays_routes_and_its_export_keeps_the_vision_tower(tmp_path, suite):
    source, run, out = write_qwen3_5(tmp_path / "source", "qwen3_5_moe"), tmp_path / "run", tmp_path / "out"
    changes = BRIEF | {"loss.algorithm": "ppo", "lora.rank": 2, "tools.builtin": "execute_bash"}
    with using_devices(1):
        hs_jax.train(hs_jax.load_config("base", short_run(source, suite, changes | {"harnesses.train": "base"})), run)
    for row in metrics(run):
        assert row["gradient_norm"] > 0 and row["critic_gradient_norm"] > 0
        assert row["logprob_gap_max"] < 1e-3 and row["route_mismatch"] < 1e-3
    first = next(hs_jax.read_episodes(run)).calls[0].tokens
    assert unpack_routes(first.routes).shape == (len(first.context) + len(first.sampled) - 1, 6, 3)

    tower = {key: x for key, x in load_file(source / "model.safetensors").items() if ".visual." in key}
    before = torch_logits(source, first.context)
    shutil.rmtree(source)
    hs_jax.export(run, out)
    exported = load_file(out / "model.safetensors")
    assert tower and all(np.array_equal(exported[key], x) for key, x in tower.items())
    assert np.abs(torch_logits(out, first.context) - before).max() > 1e-3
