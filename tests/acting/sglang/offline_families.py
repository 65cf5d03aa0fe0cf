"""Experts and recurrent layers on SGLang-JAX itself, against PyTorch."""

import asyncio
import base64
import contextlib
import dataclasses
import functools

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hs_jax
from hs_jax.acting.sglang.client import SglangClient
from hs_jax.core.protocols import SampleRequest
from hs_jax.core.trajectory.routes import unpack_routes
from hs_jax.jobs.setup.loading import load_on_host, make_engine
from hs_jax.jobs.setup.models import locate_model
from hs_jax.learning.model.huggingface import load_decoder, save_model
from hs_jax.workdir.writer import Workdir
from tests.support.models import mesh_for, torch_logits, torch_logprobs, torch_model, write_moe, write_qwen3_5
from tests.support.runs import metrics, short_run, using_devices
from tests.support.scripted import settings_with
from tests.support.sglang import ServerProcess
from tests.support.tasks import write_task

CONTEXT, END = 520, 1002
LIMITS = {"sglang.seconds": 60.0, "rollout.max_prompt_tokens": 448, "rollout.max_response_tokens": 64}
RECORD = "--enable-return-routed-experts"
STATES = "--max-recurrent-state-size=48"
SHORT = SampleRequest((5, 6, 7), 1, frozenset([END]), 1.0, 0)


@contextlib.contextmanager
def serving(first, second, workdir, flags, devices=1):
    """A fleet whose server started from `first`, and was then probed with the weights of `second`."""
    import torch

    def score(ids):
        return torch.tensor(torch_logits(second, ids)).log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()

    with ServerProcess(first, "real", context=CONTEXT, flags=flags, devices=devices) as server:
        settings = settings_with({"model.path": str(second), "sglang.servers": server.wait_until_up().url, **LIMITS})
        model = locate_model(settings.model)
        with contextlib.closing(make_engine(settings, model, Workdir(workdir), score, routes=True)) as fleet:
            fleet.publish(load_on_host(model), 1)
            yield fleet, SglangClient(server.url)


def torch_routes(folder, ids):
    import torch

    model, chosen = torch_model(folder), []
    for name, module in model.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(lambda module, inputs, outputs: chosen.append(outputs[2]))
    with torch.no_grad():
        model(torch.tensor([list(ids)]))
    return torch.stack(chosen, 1).numpy()


async def converse(fleet, folder, opening, has_routes):
    """Two turns, of which the second finds the first in the prefix cache."""
    prompt, routes, gaps = opening, [], []
    for turn in range(2):
        sample = await fleet.generate(SampleRequest(prompt, 12, frozenset([END]), 1.0, 0, "", len(routes)))
        gaps += list(np.subtract(sample.logprobs, torch_logprobs(folder, prompt, sample.ids)))
        assert bool(sample.routes) == has_routes
        routes += list(unpack_routes(sample.routes)) if has_routes else []
        seen, prompt = prompt + sample.ids[:-1], (*prompt, *sample.ids, 40 + turn, 50, 60)
    print(f"largest gap: {np.abs(gaps).max():.1e}")
    assert np.abs(gaps).max() < 1e-4
    if has_routes:
        np.testing.assert_array_equal(np.sort(routes), np.sort(torch_routes(folder, seen)))


async def assert_conversations_match(fleet, folder, has_routes):
    """More than the server runs at once, of unlike lengths."""
    openings = [tuple(range(100 * n, 100 * n + 20 + 31 * n)) for n in range(6)]
    await asyncio.gather(*(converse(fleet, folder, opening, has_routes) for opening in openings))


def write_pair(write, folder):
    return [write(folder / str(seed), seed=seed) for seed in range(2)]


def write_published(folder, kind="qwen3_5_moe", seed=0):
    """The server needs what released models have: these keys, a square state, and stacked experts."""
    rope = {"rope_type": "default", "rope_theta": 5e3, "mrope_section": [1, 1, 0], "mrope_interleaved": True}
    saved = write_qwen3_5(folder / "saved", kind, seed=seed, rope_parameters=rope, linear_value_head_dim=8)
    save_model(load_decoder(saved, mesh_for(saved)).named_weights(), saved, folder / "exported")
    return folder / "exported"


def silence_attention(folder):
    """SGLang-JAX's attention for CPUs knows neither of ranks nor of pages. Recurrent layers stay as they are."""
    tensors = load_file(file := folder / "model.safetensors")
    save_file({name: t * ("o_proj" not in name) for name, t in tensors.items()}, file, metadata={"format": "pt"})


async def test_the_routes_are_pytorchs_and_only_those_asked_for_are_sent(tmp_path):
    first, second = write_pair(write_moe, tmp_path)
    with serving(first, second, tmp_path, [RECORD]) as (fleet, client):
        await assert_conversations_match(fleet, second, has_routes=True)
        _, meta = await client.sample(dataclasses.replace(SHORT, routes_from=2), with_routes=True)
        assert len(base64.b64decode(meta.routed_experts)) == torch_routes(second, [5]).astype(np.int32).nbytes


async def test_each_rank_of_a_server_has_its_own_routes(tmp_path):
    first, second = write_pair(write_moe, tmp_path)
    silence_attention(second)
    with serving(first, second, tmp_path, [RECORD, "--tp-size=2", "--dp-size=2"], devices=2) as (fleet, _):
        await assert_conversations_match(fleet, second, has_routes=True)


async def test_a_server_without_the_flag_serves_on_even_if_asked_for_routes(tmp_path, capsys):
    first, second = write_pair(write_moe, tmp_path)
    with serving(first, second, tmp_path, []) as (fleet, client):
        assert (await client.sample(SHORT, with_routes=True))[1].routed_experts is None
        await converse(fleet, second, SHORT.prompt, has_routes=False)
    assert capsys.readouterr().err.count(RECORD) == 1


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("qwen3_5", []), ("qwen3_5", ["--disable-radix-cache"]), ("qwen3_5_moe", [RECORD])],
    ids=["dense", "dense_without_cache", "experts"],
)
async def test_qwen3_5_takes_new_weights(tmp_path, kind, flags):
    first, second = write_pair(functools.partial(write_published, kind=kind), tmp_path)
    with serving(first, second, tmp_path, [STATES, *flags]) as (fleet, _):
        await assert_conversations_match(fleet, second, has_routes=RECORD in flags)


async def test_qwen3_5_in_pages_and_ranks_as_on_a_tpu(tmp_path):
    first, second = write_pair(write_published, tmp_path)
    silence_attention(second)
    pages = ["--page-size=16", "--recurrent-track-interval=32"]
    ranks = ["--tp-size=4", "--dp-size=2", "--max-running-requests=8", "--precompile-bs-paddings=8"]
    with serving(first, second, tmp_path, [STATES, RECORD, *pages, *ranks], devices=4) as (fleet, _):
        await assert_conversations_match(fleet, second, has_routes=True)


def test_training_stays_on_policy_with_replayed_routes(tmp_path, bubblewrap):
    model = write_published(tmp_path / "model")
    for number in range(4):
        write_task(tmp_path / "suite" / f"task{number}", f"Write {number}.")
    changes = LIMITS | {"rollout.max_prompt_tokens": 1472, "harnesses.train": "base", "harnesses.wording": "terse"}
    with ServerProcess(model, "real", context=1544, flags=[STATES, RECORD]) as server, using_devices(1):
        changes |= {"sglang.servers": server.wait_until_up().url, "optimizer.learning_rate": 3e-3, "train.steps": 3}
        hs_jax.train(hs_jax.load_config("base", short_run(model, tmp_path / "suite", changes)), tmp_path / "run")
    rows = metrics(tmp_path / "run")
    print("logprob_gap_max:", [row["logprob_gap_max"] for row in rows])
    assert [row["route_mismatch"] for row in rows] == pytest.approx([0] * 3, abs=1e-3)  # Without routes it is None.
    assert [row["gradient_norm"] > 0 and row["logprob_gap_max"] < 1e-3 for row in rows] == [True] * 3
