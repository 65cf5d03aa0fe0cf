"""Every configuration, played by a policy that knows only what its prompt shows."""

import dataclasses
import json
import re

import pytest

from hs_jax.acting.harness.factory import make_harness
from hs_jax.acting.harness.preview import preview
from hs_jax.core.design.sets import SETS
from hs_jax.core.settings import HarnessSettings, ToolSettings
from hs_jax.core.trajectory.episode import Status
from hs_jax.core.trajectory.tree import token_ids
from tests.support.scripted import call, observations, play
from tests.support.tasks import answer_checker, write_task

LINKS = 12


@pytest.fixture(scope="module")
def chain(tmp_path_factory, bubblewrap):
    """Only the first file holds the code, so after compaction it survives only in the summary."""
    inputs = {f"link{n}": f"NEXT=link{n + 1}" for n in range(LINKS)} | {f"link{LINKS}": "NEXT=none"}
    inputs["link0"] += " CODE=7431"
    prompt = "Follow the links and write the code to answer.txt. NEXT=link0"
    return write_task(tmp_path_factory.mktemp("suite") / "chain", prompt, inputs, answer_checker("7431"))


def run_bash(prompt, command):
    tools = (json.loads(line)["function"] for line in prompt.splitlines() if line.startswith('{"type": "function"'))
    tool = next(tool for tool in tools if "bash command" in tool["description"])
    return call(tool["name"], **{tool["parameters"]["required"][0]: command})


def follow_links(prompt):
    code, link = re.findall(r"CODE=\d+", prompt), re.findall(r"NEXT=(\w+)", prompt)[-1]
    summary_file = re.search(r"is in the file (\S+)\. ", prompt)
    if "Write a summary" in prompt.rpartition("<|im_start|>user")[2]:
        return f"I followed links. {''.join(code[:1])}"
    if "SAVED\n" in prompt:
        return "Done."
    if link != "none":
        return run_bash(prompt, f"cat {link}")
    if not code:
        return run_bash(prompt, f"cat {summary_file[1]}; echo NEXT=none")
    return run_bash(prompt, f"echo {code[0][5:]} > answer.txt; echo SAVED")


def tier_of(code):
    return () if code in SETS["cover3"] else pytest.mark.ci if code in SETS["train18"] else pytest.mark.full


@pytest.mark.parametrize("code", [pytest.param(code, marks=tier_of(code)) for code in SETS["all243"]])
async def test_a_scripted_policy_solves_a_long_task(tiny_model, template, chain, code):
    episode = await play(tiny_model, chain, follow_links, code)
    assert (episode.status, episode.reward, episode.changed_files) == (Status.COMPLETED, 1, {"answer.txt": "added"})
    summaries = [c for c in episode.calls if c.role == "summary"]
    assert bool(summaries) == ("C0" not in code)
    assert sum(c.parent is None and c.role == "main" for c in episode.calls) == len(summaries) + 1, "one per segment"
    last_prompt = template.decode(token_ids(episode.calls, len(episode.calls) - 1))
    assert ("cat link0" in last_prompt) == ("C0" in code)
    assert ("Progress check" in last_prompt) == ("W2" in code)
    assert {c.canonical_name for message in episode.messages for c in message.tool_calls} == {"execute_bash"}


@pytest.mark.parametrize(("level", "turns", "kept"), [("C1", 10, 5), ("C2", 5, 3)])
async def test_compaction_keeps_the_last_turns(tiny_model, chain, level, turns, kept):
    calls = (await play(tiny_model, chain, follow_links, f"S0T0O0{level}W0")).calls
    assert [c.role for c in calls[: turns + 1]] == ["main"] * turns + ["summary"]
    assert [m.tool_calls[0].arguments["command"] for m in calls[turns + 1].messages if m.tool_calls] == [
        f"cat link{n}" for n in range(turns - kept, turns)
    ]


async def test_a_filling_context_is_compacted_early_where_it_would_overflow(tiny_model, chain):
    def wordy(prompt):
        reply = follow_links(prompt)
        return reply.replace("cat link", "seq 60; cat link")

    limits = {"rollout.max_response_tokens": 1500, "harnesses.compact_after_c1": 99}
    whole, compacted = [await play(tiny_model, chain, wordy, f"S0T0O0C{c}W0", limits) for c in (0, 1)]
    assert (whole.status, whole.reward) == (Status.TOKEN_LIMIT, 0)
    assert (compacted.status, compacted.reward) == (Status.COMPLETED, 1)


@pytest.mark.parametrize("level", [1, 2])
async def test_observation_metadata_comes_from_the_seed_and_keeps_the_result(tiny_model, chain, level):
    first, again, other = [
        observations(await play(tiny_model, chain, follow_links, f"S0T0O{level}C0W0", seed=seed)) for seed in (1, 1, 2)
    ]
    assert first == again != other
    assert "\nNEXT=link1 CODE=7431\n" in first[0]


@pytest.mark.parametrize(
    ("component", "changed"),
    [("S", {"system"}), ("T", {"tools"}), ("O", {"observe"}), ("C", {"compaction"}), ("W", {"system", "plans_first"})],
)
def test_a_component_changes_only_its_own_part(component, changed):
    def parts(level):
        code = "S0T0O0C0W0".replace(f"{component}0", f"{component}{level}")
        harness = make_harness(code, HarnessSettings(), ToolSettings())
        found = {field.name: getattr(harness.blueprint, field.name) for field in dataclasses.fields(harness.blueprint)}
        shown = preview(harness)
        return found | {"tools": shown["Tools"], "observe": shown["A tool's result"]}

    assert {name for name, part in parts(1).items() if part != parts(0)[name]} == changed
    assert parts(0) != parts(2) != parts(1)


async def test_an_empty_summary_keeps_the_one_before(tiny_model, chain):
    def forgetful(prompt):
        reply = follow_links(prompt)
        return "" if reply.startswith("I followed") and "your summary of them" in prompt else reply

    episode = await play(tiny_model, chain, forgetful, "S0T0O0C1W0", {"harnesses.compact_after_c1": 2})
    assert "" in [c.reply.message.content for c in episode.calls if c.role == "summary"]
    assert episode.reward == 1


async def test_a_plan_alone_is_not_taken_for_the_answer(tiny_model, chain):
    planned, free = [await play(tiny_model, chain, ["1. Look.", "Done."], f"S0T0O0C0W{w}") for w in (1, 0)]
    assert (len(planned.calls), len(free.calls)) == (2, 1)
