"""A ruined model is never saved, sampled from a checkpoint or exported, and the message says why."""

import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hs_jax
from hs_jax.core.errors import EngineError
from hs_jax.jobs.setup.loading import load_on_host
from hs_jax.jobs.setup.models import Model
from hs_jax.jobs.training.learner import Learner
from hs_jax.jobs.training.trainer import Trainer
from hs_jax.workdir.writer import Workdir
from tests.support.models import VALID_IDS
from tests.support.runs import metrics, trained_weights

PPO, LORA = {"loss.algorithm": "ppo"}, {"lora.rank": 4}
RATE, CRITIC_RATE = "optimizer.learning_rate", "ppo.critic_learning_rate"


def ruining(step, ruin, role="policy"):
    """After the update of `step`."""
    train = Learner.train

    def patched(self, number, batches):
        metrics = train(self, number, batches)
        if number == step:
            self._states[role] = ruin(self._states[role])
        return metrics

    return mock.patch.object(Learner, "train", patched)


def scaled(factor):
    return lambda state: state._replace(params=jax.tree.map(lambda x: x * factor, state.params))


def with_infinite_moments(state):
    return state._replace(adam=state.adam._replace(nu=jax.tree.map(lambda x: x + np.inf, state.adam.nu)))


@pytest.mark.ci
@pytest.mark.parametrize(
    ("changes", "key", "rate"),
    [({}, RATE, 1e30), ({}, RATE, 1.0), (LORA, RATE, 1e3), (PPO, CRITIC_RATE, 1e3)],
)
def test_a_rate_that_ruins_the_last_step_is_named_and_nothing_is_saved(train, tmp_path, changes, key, rate):
    with pytest.raises(hs_jax.UserError, match=f"diverged by step 1.*Lower {key}"):
        train(tmp_path, changes | {key: rate, "train.steps": 1})
    assert Workdir(tmp_path).kept_steps() == []


@pytest.mark.ci
def test_sft_remembers_a_sound_loss_until_its_next_checkpoint(train, tmp_path):
    (chats := tmp_path / "chats.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b c d e f g"}]}'
    )
    changes = {"sft.data": str(chats), "sft.batch_size": 1, "train.steps": 3, "checkpoint.every": 3}
    with ruining(1, scaled(10)), pytest.raises(hs_jax.UserError, match="diverged by step 3: its loss"):
        train(tmp_path / "run", changes, command=hs_jax.sft)
    assert Workdir(tmp_path / "run").kept_steps() == []


@pytest.mark.ci
def test_a_slow_ruin_does_not_push_out_the_last_good_checkpoint(train, tmp_path):
    (chats := tmp_path / "chats.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b c d e f g"}]}'
    )
    changes = {
        "sft.data": str(chats),
        "sft.batch_size": 1,
        "train.steps": 40,
        "checkpoint.every": 1,
        "checkpoint.keep": 1,
    }
    learn = Learner.train

    def sharpening(self, step, batches):
        found, state = learn(self, step, batches), self._states["policy"]
        self._states["policy"] = scaled(1.1)(state)
        return found

    with mock.patch.object(Learner, "train", sharpening), pytest.raises(hs_jax.UserError, match="its loss"):
        train(tmp_path / "run", changes | {RATE: 1e-9}, command=hs_jax.sft)
    losses = [row["loss"] for row in metrics(tmp_path / "run")]
    assert len(losses) > 2 and losses[-1] < losses[0] + np.log(VALID_IDS) / 2


@pytest.fixture(scope="module")
def one_step(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("divergence") / "run", {"train.steps": 1})


@pytest.mark.ci
@pytest.mark.parametrize(
    ("ruin", "sign"),
    [
        (scaled(np.nan), "not finite"),
        (scaled(1e6), "above"),
        (scaled(3e4), "overflow"),
        (scaled(10), "its loss"),
        (with_infinite_moments, "optimiser's state"),
    ],
)
def test_the_only_checkpoint_outlives_a_ruined_step(train, one_step, tmp_path, ruin, sign):
    run = shutil.copytree(one_step, tmp_path / "run")
    with ruining(2, ruin), pytest.raises(hs_jax.UserError, match=f"policy has diverged by step 2: .*{sign}"):
        train(run, {"train.steps": 3, "checkpoint.keep": 1})
    assert Workdir(run).kept_steps() == [1]
    assert np.abs(trained_weights(run)).max() < 2


@pytest.mark.ci
def test_an_engine_that_fails_on_ruined_weights_is_not_blamed(train, one_step, tmp_path):
    run, failing = shutil.copytree(one_step, tmp_path / "run"), [None, EngineError("Not a number.")]
    with (
        ruining(2, scaled(10)),
        mock.patch.object(Trainer, "evaluate_if_due", side_effect=failing),
        pytest.raises(hs_jax.UserError, match="diverged by step 2"),
    ):
        train(run, {"train.steps": 3, "checkpoint.every": 99, "checkpoint.keep": 1})
    assert Workdir(run).kept_steps() == [1]


@pytest.mark.ci
def test_a_ruined_checkpoint_of_an_earlier_release_is_neither_resumed_nor_exported(train, one_step, tmp_path):
    run = shutil.copytree(one_step, tmp_path / "run")
    with ruining(2, scaled(1e30)), mock.patch.object(Learner, "faults", return_value={}):
        train(run, {"train.steps": 2})
    with pytest.raises(hs_jax.UserError, match="checkpoints/2 has diverged"):
        train(run, {"train.steps": 3})
    with pytest.raises(hs_jax.UserError, match=r"Step 2 of .* has diverged"):
        hs_jax.export(run, tmp_path / "out")
    assert hs_jax.export(run, tmp_path / "out", step=1) == 1


def test_a_model_folder_with_a_weight_that_is_no_number_is_refused(tiny_model, tmp_path):
    tensors = load_file(shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors")
    tensors["model.norm.weight"][3] = np.nan
    save_file(tensors, tmp_path / "model/model.safetensors")
    with pytest.raises(hs_jax.UserError, match="final_norm is not finite"):
        load_on_host(Model(str(tmp_path / "model"), tmp_path / "model"))
