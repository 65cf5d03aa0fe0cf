"""The real command, and the official clients."""

import asyncio
import contextlib
import signal
import socket
import subprocess

import aiohttp
import pytest

import hs_jax
from hs_jax.cli.main import main
from hs_jax.core.trajectory.tree import token_ids
from tests.support import plugins
from tests.support.proxy import CLIENTS, chat_completions, served
from tests.support.runs import HS_JAX
from tests.support.scripted import END, ScriptedEngine


@contextlib.contextmanager
def hs_jax_serve(model, workdir):
    flags = [f"--model={model}", f"--workdir={workdir}", f"--config.engine.plugin={plugins.__name__}:LookingEngine"]
    with subprocess.Popen([*HS_JAX, "serve", "--port=0", *flags], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("served")
    with hs_jax_serve(tiny_model, workdir) as url:
        yield url, workdir


async def give_reward(url, key, **body):
    async with aiohttp.request("POST", f"{url}/v1/reward", json=body, headers={"Authorization": f"Bearer {key}"}) as r:
        return r.status


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", CLIENTS)
async def test_an_official_client_makes_parallel_calls_on_one_exact_path(server, tiny_model, client, stream):
    (url, workdir), engine = server, ScriptedEngine(tiny_model, [])
    text, arguments, usage = await client(url, "sk-private", stream)
    assert (text, arguments) == ("All seen.", [{"path": "b"}, {"path": "a"}])
    assert await give_reward(url, "sk-private", reward=0.5, task="mine") == 200

    *_, episode = hs_jax.read_episodes(workdir)
    assert (episode.task, episode.reward, [call.parent for call in episode.calls]) == ("mine", 0.5, [None, 0])
    ids = token_ids(episode.calls, 1)
    assert usage == (len(ids) - len(engine.encode(f"All seen.{END}")), len(engine.encode(f"All seen.{END}")))
    whole = engine.decode(ids)
    assert plugins.look_twice("") + END in whole, "the reply stands as sampled, not as echoed"
    assert whole.startswith("<|im_start|>system\nBe brief.")
    assert '"path": {"type": "string"}' in whole
    assert "<tool_response>\nin a\n</tool_response>\n<tool_response>\nin b\n" in whole
    assert "sk-private" not in (workdir / "episodes" / "episodes.jsonl").read_text()


@pytest.mark.ci
async def test_a_stopped_server_keeps_open_episodes_and_a_new_one_adds_to_them(tiny_model, tmp_path):
    for _ in range(2):
        with hs_jax_serve(tiny_model, tmp_path) as url:
            await chat_completions(url, "key", stream=False)
    episodes = list(hs_jax.read_episodes(tmp_path))
    assert [(e.rollout, e.status, len(e.calls)) for e in episodes] == [(0, "unrewarded", 2), (1, "unrewarded", 2)]
    assert episodes[0].seed != episodes[1].seed


async def test_a_reward_that_cannot_be_used_loses_nothing(tiny_model, tmp_path):
    async with served(tiny_model, plugins.LookingEngine(tiny_model), tmp_path) as (url, _):
        await chat_completions(url, "mine", stream=False)
        bodies = [{}, {"reward": "1"}, {"reward": float("nan")}, {"reward": 1e308}, {"reward": 1, "tsak": "x"}]
        assert [await give_reward(url, "mine", **body) for body in bodies] == [400] * 5
        assert await give_reward(url, "another", reward=0) == 404
        assert sorted(await asyncio.gather(*(give_reward(url, "mine", reward=1) for _ in range(2)))) == [200, 404]
    assert [(episode.reward, len(episode.calls)) for episode in hs_jax.read_episodes(tmp_path)] == [(1, 2)]


def test_a_port_in_use_is_refused_before_a_model_loads(tiny_model, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", f"--model={tiny_model}", f"--workdir={tmp_path}", f"--port={port}"]) == 2
    assert f"--port={port}" in capsys.readouterr().err
