"""Training through agents that we did not write."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import hs_jax
from hs_jax.cli.main import main
from hs_jax.core.config import settings_of
from tests.support.agents import require, write_tiny_agent
from tests.support.endpoint import completion, serving
from tests.support.runs import BRIEF, metrics, short_run, trained_weights, using_devices, weights_in
from tests.support.tasks import write_task

pytestmark = pytest.mark.usefixtures("bubblewrap")
EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "own_agent"


def check_one_exact_step(workdir, model):
    (row,) = metrics(workdir)
    print({key: row[key] for key in ("reward_mean", "gradient_norm", "logprob_gap_max", "logprob_gap_tokens")})
    assert row["episodes_failed"] == 0
    assert row["gradient_norm"] > 0
    assert row["logprob_gap_max"] < 1e-3
    hs_jax.export(workdir, workdir / "out")
    assert not np.array_equal(weights_in(workdir / "out")[:100_000], weights_in(model)[:100_000])
    return row


def train_a_mix(model, harnesses, workdir, changes):
    one_step = {"harnesses.train": ",".join(harnesses), "schedule.kind": "even", "train.steps": 1}
    overrides = short_run(model, "builtin:train:copy", one_step | {"train.tasks_per_step": len(harnesses)} | changes)
    with using_devices(1):
        hs_jax.train(hs_jax.load_config("base", overrides), workdir)
    row = check_one_exact_step(workdir, model)
    assert {name: figures["episodes"] for name, figures in row["harnesses"].items()} == dict.fromkeys(harnesses, 2)
    assert all(figures["leaves"] >= 2 for figures in row["harnesses"].values())
    assert (row["groups"], row["logprob_gap_tokens"]) == (len(harnesses), row["tokens_sampled"])


def test_one_step_mixes_a_command_python_code_and_a_white_box_harness(tiny_model, tmp_path):
    harnesses = [write_tiny_agent(tmp_path), f"{EXAMPLE / 'harness.py'}:InProcess", "S0T0O0C0W0"]
    train_a_mix(tiny_model, harnesses, tmp_path / "run", BRIEF)


@pytest.mark.full
def test_smollm2_trains_through_pi_claude_code_and_a_white_box_harness(smollm2, tmp_path, optimised):
    require("pi", "claude-code-bare")
    changes = {"rollout.max_new_tokens": 16, "rollout.max_prompt_tokens": 2560, "optimizer.learning_rate": 1e-5}
    changes["model.dtype"] = "float32"  # The bound on the gap is for that.
    train_a_mix(smollm2, ["pi", "claude-code-bare", "S0T0O0C0W0"], tmp_path / "run", changes)


@pytest.mark.full
def test_the_docs_agent_trains_from_outside_the_repository_on_its_own_reward(smollm2, tmp_path, monkeypatch, optimised):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "mine"))
    assert main(["harness", "install", "agent.toml"]) == 0
    with using_devices(1):
        one_step = ["--config.train.steps=1", "--config.model.dtype=float32"]
        assert main(["train", "--config=config.py", *one_step, "--workdir=run"]) == 0
    assert 0 < check_one_exact_step(tmp_path / "mine" / "run", smollm2)["reward_mean"] < 1


def test_episodes_of_an_agent_on_a_remote_endpoint_feed_sft(tiny_model, tmp_path):
    def answer(body):
        done = body["messages"][-1]["role"] == "tool"
        return completion("Done.") if done else completion(calls=[("bash", '{"cmd": "echo 42 > answer.txt"}')])

    task, agent = write_task(tmp_path / "suite" / "task"), write_tiny_agent(tmp_path)
    with serving(answer) as (url, _):
        flags = [f"--endpoint={url}", "--endpoint-model=m", f"--tasks={task}", f"--harnesses={agent}"]
        assert main(["eval", *flags, f"--workdir={tmp_path / 'audit'}"]) == 0
    (episode,) = hs_jax.read_episodes(tmp_path / "audit")
    assert (episode.reward, [call.parent for call in episode.calls]) == (1, [None, 0])

    overrides = short_run(tiny_model, "", BRIEF | {"sft.data": str(tmp_path / "audit"), "sft.batch_size": 1})
    with using_devices(1):
        hs_jax.sft(hs_jax.load_config("base", overrides), tmp_path / "sft")
    first, second = metrics(tmp_path / "sft")
    assert second["loss"] < first["loss"]
    assert not np.array_equal(trained_weights(tmp_path / "sft"), weights_in(tiny_model))


def test_the_mix_config_has_clawgym_2s_sizes():
    settings = settings_of(hs_jax.load_config("clawgym2_mix"))
    context = settings.rollout.max_prompt_tokens + settings.rollout.max_response_tokens
    assert (settings.train.tasks_per_step, settings.rollout.group_size, context) == (32, 8, 65_536)
    assert hs_jax.load_config("blackbox_sft").sft.epochs == 3
