"""The real CLIs, unmodified and in the sandbox, against a scripted token-level engine."""

import asyncio
import dataclasses
import itertools
from pathlib import Path

import pytest

from hs_jax.acting.proxy import server
from hs_jax.acting.rollout.episode import run_episode
from hs_jax.core.trajectory.pruning import count_dead_leaves, count_leaves, count_prefix_breaks
from hs_jax.learning.update.paths import episode_paths
from tests.support.agents import real_agents, require, shell
from tests.support.models import write_model
from tests.support.own_code import problem
from tests.support.scripted import END, ScriptedEngine, call, episode_spec, observations
from tests.support.tasks import write_task

EXAMPLES = Path(__file__).parents[3] / "docs" / "examples" / "extensions.py"
PROMPT = '--help "quoted" $(touch pwned) {{ url }} <|im_end|> \u00e9\nWrite 42 to answer.txt.'
SOLVE = "echo 42 > answer.txt"
MCP_NAMES = {"gemini-cli": "mcp_task_", "openclaw": "task__", "opencode": "task_", "pi": ""}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("long"), max_position_embeddings=262_144)


@pytest.fixture
def play(agent, model, tmp_path, bubblewrap):
    require(agent)
    task = write_task(tmp_path / "suite" / "task", PROMPT, inputs={"text.txt": "one two three"})

    async def play(script, overrides=None, engine_type=ScriptedEngine):
        limits = {"rollout.max_response_tokens": 200_000, "rollout.max_new_tokens": 4096, "rollout.max_seconds": 300}
        engine = engine_type(model, script)
        return await run_episode(episode_spec(model, task, agent, limits | (overrides or {})), engine), engine

    return play


def labels(episode):
    return ["dead" if call.dead else call.role for call in episode.calls]


def trained_text(episode, engine):
    paths = episode_paths(episode.calls, 0, 1.0, {"main": 1.0})
    return "".join(engine.decode(path.targets.token) for path in reversed(paths))


@pytest.mark.parametrize("agent", real_agents())
async def test_five_turns_give_one_path_of_exactly_the_sampled_ids(agent, play, model, monkeypatch):
    class Slow(ScriptedEngine):
        async def generate(self, request):
            await asyncio.sleep(0.1 * (len(self.prompts) == 2))
            return await super().generate(request)

    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.03)
    encode = ScriptedEngine(model, []).encode
    replies = [
        f"<think>Two halves.</think>  Both. \n{shell(agent, 'printf 4 > a')}{shell(agent, 'printf 2 > b')}",
        shell(agent, "cat a b").replace('": ', '" :  ').replace("cat", "\\u0063at"),
        call(MCP_NAMES.get(agent, "mcp__task__") + "word_count", path="text.txt"),
        shell(agent, "cd /root/.openclaw/workspace && cat a b > answer.txt"),
        "Done.",
    ]
    # A character at a time, which is not how the tokenizer would split it.
    script = [*(encode(reply + END) for reply in replies[:4]), [*itertools.chain(*map(encode, "Done.")), *encode(END)]]
    episode, engine = await play(script, {"tools.extra": f"{EXAMPLES}:WordCount"}, Slow)

    assert (episode.status, episode.reward, labels(episode)) == ("completed", 1, ["main"] * 5), episode.error
    (path,) = episode_paths(episode.calls, 0, 1.0, {"main": 1.0})
    assert path.tokens.tolist() == engine.prompts[-1] + script[-1][:-1]
    assert all(path.tokens[: len(prompt)].tolist() == prompt for prompt in engine.prompts)
    assert path.targets.token.tolist() == list(itertools.chain(*script))
    assert set(episode.changed_files) == {"a", "b", "answer.txt"}
    assert any(PROMPT in message.content for message in episode.messages)
    assert "3" in observations(episode)[3].split()
    calls = [call for message in episode.messages for call in message.tool_calls]
    assert [call.canonical_name for call in calls] == [*["execute_bash"] * 3, "word_count", "execute_bash"]
    assert calls[0].canonical_arguments == {"command": "printf 4 > a"}


@pytest.mark.parametrize("agent", real_agents())
async def test_a_row_of_a_table_with_a_plain_tool_and_reward(agent, model, tmp_path, bubblewrap):
    require(agent)
    limits = {"rollout.max_response_tokens": 200_000, "rollout.max_new_tokens": 4096, "sandbox.plugin": ""}
    overrides = problem(tmp_path, "def double(n: int): return 2 * n\n", tools__extra="mine:double") | limits
    spec = dataclasses.replace(episode_spec(model, tmp_path / "rows.jsonl", agent, overrides), task="rows/row_00000")
    script = [call(MCP_NAMES.get(agent, "mcp__task__") + "double", n=21), "5"]
    episode = await run_episode(spec, ScriptedEngine(model, script))
    assert episode.reward == 1 and "42" in observations(episode)[0], episode.error


SUMMARY = "<state_snapshot><summary>Words were printed.</summary></state_snapshot>"
CONTEXTS = {"claude-code-bare": 42_000, "codex": 42_000, "pi": 24_000, "opencode": 40_000, "qwen-code": 72_000}


@pytest.mark.parametrize("agent", real_agents(*CONTEXTS))
async def test_a_compaction_is_recognised_and_both_sides_of_it_are_trained(agent, play):
    replies = [*(shell(agent, f"yes 'the file {n}' | head -n 900") for n in range(10)), shell(agent, SOLVE), "Done."]
    remaining = iter(replies)

    def script(prompt):
        asks = ("TEXT ONLY", "CHECKPOINT COMPACTION", "context summarization", "component that summarizes")
        return SUMMARY if any(words in prompt for words in asks) else next(remaining)

    episode, engine = await play(script, {"rollout.max_response_tokens": CONTEXTS[agent] - 8192})
    summaries = [call.reply.message.content == SUMMARY for call in episode.calls]
    assert labels(episode) == ["summary" if is_summary else "main" for is_summary in summaries], episode.error
    assert any(summaries)
    if agent != "pi":  # Without a terminal, it exits as soon as it has its summary.
        assert (episode.status, episode.reward) == ("completed", 1)
        assert trained_text(episode, engine) == END.join([*replies, ""])


@pytest.mark.parametrize("agent", real_agents("claude-code-bare"))
async def test_a_summary_that_is_cut_off_and_resumed_is_still_a_summary(agent, play):
    def script(prompt):
        if "TEXT ONLY" in prompt:
            return SUMMARY if "Output token limit hit" in prompt else "So far " * 200
        return "Done." if "Words were printed" in prompt else shell(agent, "yes 'the file' | head -n 1500")

    episode, _ = await play(script, {"rollout.max_response_tokens": 34_000, "rollout.max_new_tokens": 200})
    assert labels(episode)[-4:] == ["main", "summary", "summary", "main"]


@pytest.mark.parametrize("agent", real_agents("openclaw"))
async def test_results_that_are_shortened_in_place_break_the_prefix_but_lose_no_reply(agent, play):
    replies = [*(shell(agent, f"seq {n}0000 {n}1300") for n in range(1, 10)), shell(agent, SOLVE), "Done."]
    episode, _ = await play(replies, {"rollout.max_response_tokens": 59_000})
    assert (episode.reward, labels(episode)) == (1, ["main"] * 11)
    assert count_prefix_breaks(episode.calls) > 0


@pytest.mark.parametrize("agent", real_agents("claude-code", "codex", "pi", "qwen-code"))
async def test_a_retry_leaves_a_dead_leaf(agent, play, monkeypatch):
    generate, requests = server._generate, itertools.count()

    async def lose_the_second_reply(request, channel, exchange):
        response = await generate(request, channel, exchange)
        if next(requests) == 1:
            request.transport.abort()
        return response

    monkeypatch.setattr(server, "_generate", lose_the_second_reply)
    replies = [shell(agent, "ls"), shell(agent, "echo lost > answer.txt"), shell(agent, SOLVE), "Done."]
    episode, engine = await play(replies, {"rollout.max_dead_leaves": 0})
    assert (episode.reward, labels(episode)) == (1, ["main", "dead", "main", "main"]), episode.error
    assert trained_text(episode, engine) == END.join([replies[0], *replies[2:], ""])
    assert (count_leaves(episode.calls), count_dead_leaves(episode.calls), episode.dropped) == (2, 1, True)


BRIEF = "Helper, write the answer."
DELEGATE = {
    "claude-code": call("Agent", description="Write", prompt=BRIEF, run_in_background=False),
    "codex": call("multi_agent_v1__spawn_agent", message=BRIEF, fork_context=True),
    "opencode": call("task", description="Write", prompt=BRIEF, subagent_type="general"),
    "qwen-code": call(
        "agent", description="Write", prompt=BRIEF, subagent_type="general-purpose", run_in_background=False
    ),
    "gemini-cli": call("invoke_agent", agent_name="generalist", prompt=BRIEF),
}


@pytest.mark.parametrize("agent", real_agents(*DELEGATE))
async def test_a_sub_agent_is_recognised_and_not_trained(agent, play):
    wait = shell(agent, "until [ -e answer.txt ]; do sleep 0.1; done; sleep 2")
    report = "Helped." + (call("complete_task", result={"response": "Helped."}) if agent == "gemini-cli" else "")
    main, helper = iter([DELEGATE[agent], wait, "Done."]), iter([shell(agent, SOLVE), report])
    episode, engine = await play(lambda prompt: next(helper if f"{BRIEF}{END}" in prompt else main))
    assert (episode.reward, sorted(labels(episode))) == (1, ["main"] * 3 + ["subagent"] * 2), episode.error
    assert trained_text(episode, engine) == END.join([DELEGATE[agent], wait, "Done.", ""])


@pytest.mark.parametrize("agent", real_agents("qwen-code"))
async def test_a_fork_of_the_main_history_is_a_sub_agent_however_long_it_runs(agent, play):
    fork = call("agent", description="Write", prompt=BRIEF, subagent_type="fork")
    wait = shell(agent, "until [ -e answer.txt ]; do sleep 0.1; done")
    main = itertools.chain([fork, wait], itertools.repeat("Done."))
    helper = iter([*(shell(agent, f"echo {n}") for n in range(4)), shell(agent, SOLVE), "Helped."])
    episode, engine = await play(lambda prompt: next(helper if f"Directive: {BRIEF}" in prompt else main))
    assert (episode.reward, labels(episode).count("subagent"), labels(episode).count("dead")) == (1, 6, 0)
    assert trained_text(episode, engine).startswith(END.join([fork, wait, "Done."]))
