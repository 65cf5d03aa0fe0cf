"""Histories as real agents rewrite them, through the recording chat."""

import dataclasses
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hs_jax.acting.chat.factory import make_budget, make_chat
from hs_jax.core.settings import LossSettings, RolloutSettings
from hs_jax.core.trajectory import pruning
from hs_jax.core.trajectory.episode import Episode, Grade, Status
from hs_jax.core.trajectory.messages import Message, ToolSpec
from hs_jax.learning.update.batch import grpo_batch
from hs_jax.learning.update.paths import episode_paths
from tests.support.scripted import ScriptedEngine, call

TOOLS = [ToolSpec("look", "", {})]
OPENING = [Message("system", "Rules."), Message("user", "The task.")]
BRIEF = "Find the file for me."


@pytest.fixture(scope="module")
def new_chat(tiny_model, template):
    engine = ScriptedEngine(tiny_model, [])

    def new(script=None):
        numbers = itertools.count()
        engine._script = script or (lambda prompt: f"Step {next(numbers)}. {call('look', what=BRIEF)}")
        return make_chat(engine, template, make_budget(template, RolloutSettings()), 0), engine

    return new


async def turn(chat, history, tools=TOOLS, role="main"):
    reply = (await chat.complete(history, tools, role)).message
    return [*history, reply, *(Message("tool", f"result {c.id}", tool_call_id=c.id) for c in reply.tool_calls)]


def labels(chat):
    return ["dead" if call.dead else call.role for call in pruning.prune(chat.calls)]


ACTIONS = st.lists(st.sampled_from(["go on", "retry", "trim", "compact", "compact fully", "delegate"]), max_size=10)


@given(ACTIONS)
async def test_exactly_the_replies_that_the_main_agent_used_are_trained(new_chat, actions):
    (chat, engine), history, expected, breaks = new_chat(), OPENING, [], 0
    for number, action in enumerate(["retry", *actions]):
        if action == "retry":
            await turn(chat, history)
            expected.append("dead")
        elif action == "trim":
            breaks += any(message.role == "tool" for message in history[:-1])  # The last result is still unsent.
            history = [dataclasses.replace(m, content=f"cut {number}") if m.role == "tool" else m for m in history]
        elif action == "delegate":
            await turn(chat, await turn(chat, [OPENING[0], Message("user", f"Helper.\n{BRIEF}")]))
            expected += ["subagent"] * 2
        elif action != "go on":
            await turn(chat, [*history, Message("user", "Summarise.")], role="summary")
            history = [*OPENING, Message("user", "A summary"), *history[-2:] * (action == "compact")]
            expected.append("summary")
        history = await turn(chat, history)
        expected.append("main")

    assert labels(chat) == expected
    calls, used = pruning.prune(chat.calls), [number for number, label in enumerate(expected) if label == "main"]
    paths = episode_paths(calls, 0, 1.0, {"main": 1.0})
    seen = [path.tokens[: source + 1].tolist() for path in paths for source in path.targets.source]
    prompts, sampled = engine.prompts[-len(calls) :], [list(call.tokens.sampled) for call in calls]
    assert sorted(seen) == sorted(prompts[n] + sampled[n][:k] for n in used for k in range(len(sampled[n])))
    assert [m.content for m in pruning.main_transcript(calls) if m.role == "assistant"] == [f"Step {n}." for n in used]
    assert pruning.count_prefix_breaks(calls) == breaks
    assert pruning.count_dead_leaves(calls) == expected.count("dead")


async def test_of_two_branches_the_longer_lives_even_if_it_is_older(new_chat):
    chat, _ = new_chat()
    start = await turn(chat, OPENING)
    await turn(chat, await turn(chat, await turn(chat, start)))
    await turn(chat, await turn(chat, start))
    assert labels(chat) == ["main"] * 4 + ["dead"] * 2
    assert (pruning.count_leaves(chat.calls), pruning.count_dead_leaves(pruning.prune(chat.calls))) == (2, 1)


async def test_a_reply_that_the_agent_cut_short_stays_alive_but_is_not_spliced(new_chat):
    (chat, engine), history = new_chat(lambda prompt: "Action: ls\nObservation: made up"), list(OPENING)
    for _ in range(3):
        await chat.complete(history)
        history += [Message("assistant", "Action: ls"), Message("user", "Observation: real")]
    assert labels(chat) == ["main"] * 3
    assert "made up" not in engine.decode(engine.prompts[-1])


async def test_a_summary_that_ends_on_an_old_argument_is_no_brief(new_chat):
    chat, _ = new_chat(lambda prompt: f"I asked:\n{BRIEF}" if "Summarise" in prompt else call("look", what=BRIEF))
    summary = (await turn(chat, [*await turn(chat, OPENING), Message("user", "Summarise.")], role="summary"))[-1]
    await turn(chat, [*OPENING, Message("user", f"So far:\n{summary.content}")])
    assert labels(chat) == ["main", "summary", "main"]


async def test_a_copy_of_the_agent_that_the_policy_starts_is_a_sub_agent(new_chat):
    chat, _ = new_chat()
    history = await turn(chat, OPENING)
    await turn(chat, [OPENING[0], Message("user", "Do it for me.")])
    await turn(chat, history)
    assert labels(chat) == ["main", "subagent", "main"]


async def test_a_side_call_during_a_tool_is_a_helpers_but_a_pipelines_next_stage_is_not(new_chat):
    other = [Message("system", "You read web pages."), Message("user", "A page")]
    chat, _ = new_chat()
    history = await turn(chat, OPENING)
    await turn(chat, other, tools=())
    await turn(chat, history)
    assert labels(chat) == ["main", "subagent", "main"]
    chat, _ = new_chat(lambda prompt: "A plan.")
    await turn(chat, OPENING)
    await turn(chat, other)
    assert labels(chat) == ["main", "main"]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda calls: [dataclasses.replace(c, id=f"_{c.id}-", name="invalid", arguments={}) for c in calls],
        lambda calls: [dataclasses.replace(c, id="") for c in calls],
        lambda calls: calls[1:],
        lambda calls: [],
    ],
    ids=["edited", "without ids", "one deleted", "all deleted"],
)
async def test_stored_ids_are_spliced_in_whatever_the_client_did_to_the_calls(new_chat, rewrite):
    chat, engine = new_chat(lambda prompt: f"<think>Hm.</think> Both.{call('look', n=9000.0)}{call('unknown')}")
    reply = (await chat.complete(OPENING, TOOLS)).message
    echo = Message("assistant", "Both.", tool_calls=tuple(rewrite(reply.tool_calls)))
    await chat.complete([*OPENING, echo, Message("user", "Go on")], TOOLS)
    first = [*engine.prompts[-2], *chat.calls[0].tokens.sampled]
    assert engine.prompts[-1][: len(first)] == first


async def test_weights_by_role_and_a_dropped_episode_that_still_sets_the_baseline(new_chat):
    chat, _ = new_chat()
    await turn(chat, OPENING)
    history = await turn(chat, OPENING)
    await turn(chat, [Message("user", BRIEF)])
    await turn(chat, history)
    calls = pruning.prune(chat.calls)
    kept = Episode(
        task="t", harness="h", step=1, rollout=0, seed=0, status=Status.COMPLETED, grade=Grade(1.0), calls=calls
    )
    episodes = [kept, dataclasses.replace(kept, grade=Grade(0.0), dropped=True)]
    dead, first, helper, last = (len(call.tokens.sampled) for call in calls)
    for weight in (0.0, 0.5):
        batch = grpo_batch(episodes, LossSettings(subagent_weight=weight, dead_weight=weight / 2), [4096], 1, True)
        assert batch.denominator == weight / 2 * dead + first + weight * helper + last
        assert batch.advantages == pytest.approx([1, -1], abs=1e-4)
