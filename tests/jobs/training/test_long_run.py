"""Fifty steps of the quickstart in small, with its real rewards."""

from unittest import mock

import jax
import numpy as np
import pytest
import torch

import hs_jax
from hs_jax.core.files.models import NANO
from hs_jax.jobs.training.monitor.display import Display
from tests.support import torch_trainer
from tests.support.models import torch_model
from tests.support.runs import metrics, using_devices

pytestmark = pytest.mark.ci
STEPS, COMPARED = 50, 20
CHANGES = {"train.steps": STEPS, "train.tasks_per_step": 2, "rollout.group_size": 4, "engine.max_batch": 8}
CHANGES |= {"eval.tasks": "", "checkpoint.every": COMPARED, "train.profile": True}


def train_and_count(workdir, changes):
    """How many programs had been compiled by the end of each step, and their names."""
    compiled, counts = [], []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    with using_devices(1), mock.patch.object(Display, "step_done", lambda *_: counts.append(len(compiled))):
        hs_jax.train(hs_jax.load_config("quickstart", CHANGES | changes), workdir)
    jax.monitoring.unregister_event_duration_listener(note)
    return counts, compiled


@pytest.fixture(scope="module")
def run(tmp_path_factory, bubblewrap):
    workdir = tmp_path_factory.mktemp("long") / "run"
    return workdir, *train_and_count(workdir, {})


def test_nothing_is_compiled_after_the_first_step(run):
    workdir, counts, compiled = run
    assert len({row["tokens_padded"] for row in metrics(workdir)}) > 3
    assert len(counts) == STEPS
    assert counts[0] == counts[-1] > 0, compiled[counts[0] :]


def test_the_trace_holds_a_steps_sampling_and_update(run):
    (trace,) = run[0].glob("tensorboard/plugins/profile/*/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    names = {event.name for plane in planes for line in plane.lines for event in line.events}
    assert {"PjitFunction(run_layers)", "PjitFunction(accumulate)", "PjitFunction(apply)"} <= names


def test_twenty_steps_give_the_weights_and_logprobs_of_a_plain_pytorch_trainer(run, tmp_path):
    workdir, episodes = run[0], list(hs_jax.read_episodes(run[0]))
    assert sum(row["gradient_norm"] > 0 for row in metrics(workdir)[:COMPARED]) > COMPARED / 2
    hs_jax.export(workdir, tmp_path / "ours", step=COMPARED)
    before, ours, theirs = torch_model(NANO), torch_model(tmp_path / "ours"), torch_model(NANO)
    batches = [[episode for episode in episodes if episode.step == step] for step in range(1, COMPARED + 2)]
    torch_trainer.train(theirs, batches[:COMPARED], learning_rate=2e-4)

    with torch.no_grad():
        weights = zip(before.parameters(), ours.parameters(), theirs.parameters(), strict=True)
        error = np.max([float((a - b).norm() / (b - start).norm()) for start, a, b in weights])
        # The next step was sampled from our weights.
        gap, change = (
            np.max([
                np.abs(torch_trainer.call_logprobs(model, episode.calls, index).numpy() - call.tokens.logprobs).max()
                for episode in batches[COMPARED]
                for index, call in enumerate(episode.calls)
            ])
            for model in (theirs, before)
        )  # fmt: skip
    print(f"weights differ by {error:.1e} of their change, log-probabilities by {gap:.1e}; those moved by {change:.1f}")
    assert error < 1e-2  # Adam magnifies the rounding of gradients near 0.
    assert gap < 1e-4 < 0.1 < change


@pytest.mark.full
def test_ppo_with_a_reference_in_bfloat16_compiles_nothing_late_either(tmp_path, bubblewrap):
    ppo = {"loss.algorithm": "ppo", "loss.kl": 0.01, "train.minibatches": 2, "model.dtype": "bfloat16"}
    counts, compiled = train_and_count(tmp_path / "run", ppo | {"train.steps": 20, "train.profile": False})
    assert counts[0] == counts[-1] > 0, compiled[counts[0] :]
