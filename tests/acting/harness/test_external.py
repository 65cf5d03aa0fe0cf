"""Agents of a user's own: a command with a definition, and Python code with an endpoint."""

import asyncio
import dataclasses
import functools
import os
import re
import socket

import aiohttp
import pytest
from mcp import Client

import hs_jax
from hs_jax.acting.harness.external.agent import ExternalHarness
from hs_jax.acting.harness.external.definition import Packages
from hs_jax.acting.harness.external.install import install, is_installed
from hs_jax.acting.rollout import episode as episode_module
from hs_jax.acting.rollout.episode import run_episode
from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.cli.main import main
from hs_jax.core.design.sets import shipped_agents
from hs_jax.core.errors import EngineError
from hs_jax.core.trajectory.tree import token_ids
from tests.support.agents import write_tiny_agent
from tests.support.runs import short_run
from tests.support.scripted import ScriptedEngine, call, episode_spec, observations, play
from tests.support.tasks import write_task

pytestmark = pytest.mark.usefixtures("bubblewrap")
SOLVE = call("bash", cmd="echo 42 > answer.txt")


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "my agents, new").mkdir()
    write_tiny_agent(tmp_path / "my agents, new")
    (tmp_path / "tiny.toml").write_text('extends = "my agents, new/tiny.toml"')
    return str(tmp_path / "tiny.toml")


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path / "suite" / "task", "-x '$(id)' {{ key }}")


class Shout:
    spec = hs_jax.ToolSpec("shout", "", {"type": "object", "properties": {"text": {"type": "string"}}})

    async def __call__(self, arguments, sandbox):
        return hs_jax.ToolResult(arguments["text"].upper())


@pytest.fixture
def task_has_a_tool(monkeypatch):
    load = Catalog.load
    monkeypatch.setattr(Catalog, "load", lambda *given: dataclasses.replace(load(*given), tools=(Shout(),)))


@pytest.fixture
def play_in_process(tiny_model, task, monkeypatch):
    async def play_with(run, script, **overrides):
        monkeypatch.setattr(episode_module, "harness_for", lambda *_: type("Own", (), {"run": staticmethod(run)}))
        return await play(tiny_model, task, script, overrides=overrides)

    return play_with


async def test_a_command_solves_a_task_and_leaves_no_descriptor_open(tiny_model, task, tiny):
    await play(tiny_model, task, ["Done."], tiny)
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    episode = await play(tiny_model, task, [SOLVE, "Done."], tiny)
    assert (episode.status, episode.reward, episode.changed_files) == ("completed", 1, {"answer.txt": "added"})
    assert episode.messages[0].content == "-x '$(id)' {{ key }}"
    assert episode.messages[1].tool_calls[0].canonical_arguments == {"command": "echo 42 > answer.txt"}
    assert len(os.listdir("/proc/self/fd")) == before  # noqa: PTH208


async def test_it_cannot_reach_a_server_on_the_host(tiny_model, task, tiny):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        probe = call("bash", cmd=f"bash -c 'echo > /dev/tcp/127.0.0.1/{ours.getsockname()[1]}'")
        episode = await play(tiny_model, task, [probe, "Done."], tiny)
    assert "Connection refused" in observations(episode)[0]


@pytest.mark.parametrize(
    ("then", "overrides", "status"),
    [
        (call("bash", cmd="true"), {"rollout.max_turns": 3}, "turn_limit"),
        (call("bash", cmd="seq 9000"), {}, "token_limit"),
        (call("bash", cmd="sleep 60"), {"rollout.max_seconds": 5}, "time_limit"),
        (call("bash", wrong="name"), {}, "agent_crashed"),
    ],
)
async def test_what_the_policy_causes_is_scored(tiny_model, task, tiny, then, overrides, status):
    episode = await play(tiny_model, task, [SOLVE, then, then], tiny, overrides)
    assert (episode.status, episode.reward) == (status, 1)
    assert ("KeyError" in episode.error) == (status == "agent_crashed")


async def test_what_it_does_not_cause_is_not(tiny_model, task, tiny, tmp_path):
    def fail_later(prompt):
        if "answer.txt" in prompt:
            raise EngineError("out of memory")
        return SOLVE

    (broken := tmp_path / "broken.toml").write_text('command = ["sh", "-c", "echo no licence"]')
    episodes = [
        await play(tiny_model, task, fail_later, tiny),
        await play(tiny_model, task, [], str(broken)),
        await play(tiny_model, task, [], tiny, {"rollout.max_prompt_tokens": 2, "rollout.max_response_tokens": 2}),
    ]
    assert [episode.status for episode in episodes] == ["engine_error", "sandbox_error", "prompt_too_long"]
    assert [episode.reward for episode in episodes] == [None] * 3
    assert "no licence" in episodes[1].error


@pytest.mark.usefixtures("task_has_a_tool")
async def test_a_tasks_tool_reaches_agents_and_white_box_harnesses_alike(tiny_model, task, tiny):
    for harness in (tiny, "S0T0O0C0W0"):
        episode = await play(tiny_model, task, [call("shout", text="hi"), call("shout", text=1), "Done."], harness)
        assert observations(episode) == ["HI", "Error: text: 1 is not of type 'string'."]


@pytest.mark.usefixtures("task_has_a_tool")
async def test_the_official_mcp_client_works_with_the_key_and_not_without(play_in_process):
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared._httpx_utils import create_mcp_http_client

    async def run(session):
        endpoint = await session.endpoint()
        async with aiohttp.request("POST", f"{endpoint.url}/mcp", json={}, headers={"x-api-key": "other"}) as refused:
            assert refused.status == 401
        async with (
            create_mcp_http_client({"Authorization": f"Bearer {endpoint.key}"}) as http,
            Client(streamable_http_client(f"{endpoint.url}/mcp", http_client=http)) as client,
        ):
            assert [tool.name for tool in (await client.list_tools()).tools] == ["shout"]
            assert (await client.call_tool("shout", {"text": "hi"})).content[0].text == "HI"
            assert (await client.call_tool("whisper", {})).is_error
        return "completed"

    episode = await play_in_process(run, [])
    assert episode.status == "completed", episode.error


async def ask(endpoint, text):
    body, headers = {"messages": [{"role": "user", "content": text}]}, {"x-api-key": endpoint.key}
    async with aiohttp.request("POST", f"{endpoint.url}/v1/chat/completions", json=body, headers=headers) as response:
        response.raise_for_status()


async def test_a_call_still_in_flight_is_waited_for(play_in_process, monkeypatch):
    started, left_behind, generate = asyncio.Event(), [], ScriptedEngine.generate

    async def slowly(*given):
        started.set()
        await asyncio.sleep(0.2)
        return await generate(*given)

    async def run(session):
        left_behind.append(asyncio.create_task(ask(await session.endpoint(), "Hello")))
        await started.wait()
        return "completed"

    monkeypatch.setattr(ScriptedEngine, "generate", slowly)
    assert len((await play_in_process(run, ["Late."])).calls) == 1
    await asyncio.gather(*left_behind, return_exceptions=True)


async def test_a_limit_counts_before_the_error_that_it_causes_in_the_agent(play_in_process):
    async def run(session, text):
        await ask(await session.endpoint(), "Hello")
        await ask(await session.endpoint(), text)

    too_long = await play_in_process(functools.partial(run, text="7 " * 9000), ["Hi."])
    too_many = await play_in_process(functools.partial(run, text="More"), ["Hi."], **{"rollout.max_turns": 1})
    assert [(episode.status, episode.reward) for episode in (too_long, too_many)] == [
        ("token_limit", 0),
        ("turn_limit", 0),
    ]


@pytest.mark.full
async def test_256_sandboxed_agents_at_once_each_reach_only_their_own_episode(tiny_model, task, tiny):
    everyone = asyncio.Barrier(256)

    class Engine(ScriptedEngine):
        async def generate(self, request):
            await asyncio.wait_for(everyone.wait(), 600)
            return await super().generate(request)

    engines = [Engine(tiny_model, [call("bash", cmd=f"echo '<{n}>'"), f"<{n}>"]) for n in range(256)]
    spec = episode_spec(tiny_model, task, tiny)
    episodes = await asyncio.gather(*(run_episode(spec, engine) for engine in engines))
    assert {episode.status for episode in episodes} == {"completed"}
    marks = [re.findall(r"<(\d+)>", engines[0].decode(token_ids(episode.calls, 1))) for episode in episodes]
    assert marks == [[str(number)] * 3 for number in range(256)]


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("command = [", "not valid TOML"),
        ('comand = ["x"]', "comand is unknown. Did you mean command"),
        ('command = "x --y"', "command: Input should be a valid"),
        ('command = ["{{ promt }}"]', "'promt' is undefined. Templates can use url"),
        ('command = ["x"]\nsummary = "("', "summary"),
        ('command = ["x"]\nsummary = "Summarise|"', "would match every call"),
        ('command = ["x"]\nmounts."/a" = "absent"', "an existing path"),
        ('extends = "mine.toml"', "extends itself"),
        ('command = ["x"]\ninstall.npm = ["absent@0"]', "hs-jax harness install"),
        ('command = ["absent"]', "does not start.*cannot start the command"),
        ('extends = "tiny.toml"\ncommand = ["python3", "/opt/tiny.py", "{{ prompt * 900 }}"]', "does not fit.*Raise"),
    ],
)
def test_a_mistake_is_refused_at_start(tiny_model, task, tiny, tmp_path, definition, message):
    (mine := tmp_path / "mine.toml").write_text(definition)
    config = hs_jax.load_config("base", short_run(tiny_model, task, {"harnesses.train": str(mine)}))
    with pytest.raises(hs_jax.UserError, match=message):
        hs_jax.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_every_shipped_agent_is_pinned_and_can_be_shown(capsys):
    for name in shipped_agents():
        assert re.search(r"@\d+\.\d+\.\d+$", ExternalHarness.named(name).definition.install.npm[0])
        assert main(["harness", "show", name]) == 0
        assert "http://127.0.0.1:PORT" in capsys.readouterr().out


@pytest.mark.ci
def test_a_failed_installation_names_its_cause_and_does_not_count(tmp_path, monkeypatch):
    monkeypatch.setenv("HS_JAX_CACHE", str(tmp_path))
    with pytest.raises(hs_jax.UserError, match="nodejs=999"):
        install(packages := Packages(conda=("nodejs=999",)))
    assert not is_installed(packages)
