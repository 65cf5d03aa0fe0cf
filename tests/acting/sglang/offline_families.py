"""Experts and recurrent layers on SGLang-JAX itself, against PyTorch."""

import asyncio
import base64
import contextlib
import dataclasses

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hs_jax.acting.sglang.client import SglangClient
from hs_jax.core.protocols import SampleRequest
from hs_jax.core.trajectory.routes import unpack_routes
from hs_jax.jobs.setup.loading import _make_fleet, load_on_host
from hs_jax.jobs.setup.models import locate_model
from hs_jax.workdir.writer import Workdir
from tests.support.models import torch_logits, torch_logprobs, torch_model, write_moe
from tests.support.scripted import settings_with
from tests.support.sglang import ServerProcess

CONTEXT, END = 520, 1002
LIMITS = {"rollout.max_prompt_tokens": 448, "rollout.max_response_tokens": 64}
RECORD = "--enable-return-routed-experts"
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
        with contextlib.closing(_make_fleet(settings, model, Workdir(workdir), score, routes=True)) as fleet:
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


async def test_the_routes_are_pytorchs_and_only_those_asked_for_are_sent(tmp_path):
    first, second = write_pair(write_moe, tmp_path)
    with serving(first, second, tmp_path, [RECORD]) as (fleet, client):
        await assert_conversations_match(fleet, second, has_routes=True)
        _, meta = await client.sample(dataclasses.replace(SHORT, routes_from=2), with_routes=True)
        assert len(base64.b64decode(meta.routed_experts)) == torch_routes(second, [5]).astype(np.int32).nbytes


async def test_each_rank_of_a_server_has_its_own_routes(tmp_path):
    """SGLang-JAX's attention for CPUs mixes up the ranks, so these models do without attention."""
    first, second = write_pair(write_moe, tmp_path)
    tensors = load_file(file := second / "model.safetensors")
    save_file({name: t * ("o_proj" not in name) for name, t in tensors.items()}, file, metadata={"format": "pt"})
    with serving(first, second, tmp_path, [RECORD, "--tp-size=2", "--dp-size=2"], devices=2) as (fleet, _):
        await assert_conversations_match(fleet, second, has_routes=True)


async def test_a_server_without_the_flag_serves_on_even_if_asked_for_routes(tmp_path, capsys):
    first, second = write_pair(write_moe, tmp_path)
    with serving(first, second, tmp_path, []) as (fleet, client):
        assert (await client.sample(SHORT, with_routes=True))[1].routed_experts is None
        await converse(fleet, second, SHORT.prompt, has_routes=False)
    assert capsys.readouterr().err.count(RECORD) == 1
