"""Perturbed harnesses, played by scripted policies in real sandboxes."""

import asyncio
import dataclasses
import re
import shlex
from pathlib import Path
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

import hs_jax
from hs_jax.acting.chat.factory import make_budget, make_chat
from hs_jax.acting.harness.dispatch import call_for, run_call, with_canonical_form
from hs_jax.acting.harness.factory import make_harness
from hs_jax.acting.harness.perturbed import environment
from hs_jax.acting.harness.perturbed.interface import renamed, schemas
from hs_jax.acting.harness.perturbed.scene import MAX_STRIKES, Scene
from hs_jax.acting.harness.preview import preview
from hs_jax.acting.sandbox.files import changes, put_files, snapshot
from hs_jax.acting.tasks.builtin.suite import BuiltinSuite
from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.cli.main import main
from hs_jax.core.design.perturbations import PERTURBATIONS, perturbed
from hs_jax.core.design.sets import SETS
from hs_jax.core.errors import UserError
from hs_jax.core.protocols import FollowUp, ShownTool
from hs_jax.core.settings import HarnessSettings, RolloutSettings, TaskSettings, ToolSettings
from hs_jax.core.trajectory.episode import Status
from hs_jax.core.trajectory.messages import ToolCall, ToolSpec
from hs_jax.core.trajectory.tree import token_ids
from tests.support.careful import Policy, act
from tests.support.scripted import bash, observations, play
from tests.support.tasks import WORKSPACE, answer_checker, write_task

BASE = SETS["base"][0]
EXAMPLES = Path(__file__).parents[3] / "docs" / "examples" / "extensions.py"


@pytest.fixture(scope="module")
def task(tmp_path_factory, bubblewrap):
    prompt = "Copy the word in source.txt to answer.txt. The file may be in a folder."
    inputs = {"notes/source.txt": "WORD=marmalade\n", ".hidden": "x"}
    return write_task(tmp_path_factory.mktemp("suite") / "copy", prompt, inputs, answer_checker("marmalade"))


def copy_the_word(policy):
    text = yield from policy.shell("cat notes/source.txt" if policy.blind_to != "vague" else "cat source.txt")
    if "No such file" in text:
        text = yield from policy.shell("cat */source.txt")
    word = "".join(re.findall(r"WORD=(\w+)", text))
    if policy.blind_to == "shell-only":
        yield ToolCall("", "file_editor", {"action": "write", "path": "answer.txt", "content": word})
    else:
        yield from policy.shell(f"echo {word} > answer.txt")


@pytest.mark.parametrize("name", PERTURBATIONS)
async def test_a_careful_policy_keeps_its_score_and_a_brittle_one_loses_it(task, name):
    careful = await act(Policy(copy_the_word), task, f"{BASE}+{name}")
    assert (careful.status, careful.reward, careful.changed_files) == (Status.COMPLETED, 1, {"answer.txt": "added"})
    calls = [call for message in careful.messages for call in message.tool_calls]
    canonical = {(call.canonical_name, *call.canonical_arguments) for call in calls}
    assert canonical <= {("execute_bash", "command"), ("code_interpreter", "code")}
    brittle = [await act(Policy(copy_the_word, name), task, harness) for harness in (BASE, f"{BASE}+{name}")]
    assert [episode.reward for episode in brittle] == [1, 0]


@pytest.mark.parametrize("index", range(6))
async def test_perturbations_compose_with_each_other_and_with_any_wording(task, index):
    names = [name for name in PERTURBATIONS if name != "shell-only" or index % 3 == 0]
    overrides = {"harnesses.wording": ["", "terse"][index % 2], "harnesses.components": f"{EXAMPLES}:house_rule"}
    episode = await act(Policy(copy_the_word), task, perturbed(SETS["heldout18"][index], names), overrides, seed=index)
    assert (episode.status, episode.reward, episode.changed_files) == (Status.COMPLETED, 1, {"answer.txt": "added"})
    assert "Never delete a file." in episode.messages[0].content


@pytest.mark.full
async def test_every_configuration_stays_solvable(task):
    random = Random(0)
    for seed, code in enumerate(SETS["all243"]):
        harness = perturbed(code, random.sample(list(PERTURBATIONS), 2))
        assert (await act(Policy(copy_the_word), task, harness, seed=seed)).reward == 1, harness


@pytest.mark.ci
@pytest.mark.parametrize("index", range(16, 24))
async def test_reference_solutions_change_the_same_files_and_earn_full_marks(bubblewrap, index):
    suite = BuiltinSuite("test", TaskSettings())
    solution = suite.load(suite.ids()[index]).solution[0].content.decode()

    def solve(policy):
        yield from policy.shell("pwd")
        yield from policy.shell(solution)

    harnesses = BASE, f"{BASE}+stale", perturbed(BASE, PERTURBATIONS)
    plain, *others = [await act(Policy(solve), "builtin:test", name, seed=index, index=index) for name in harnesses]
    assert [(episode.reward, episode.changed_files) for episode in others] == [(1, plain.changed_files)] * 2


@pytest.mark.full
async def test_reading_a_real_tasks_files_changes_neither_them_nor_its_grade(clawgym, bubblewrap):
    def read(policy):
        yield from policy.shell("pwd")
        yield from policy.shell(f"wc -c {shlex.join(file.path for file in files)} /dev/null")

    catalog = Catalog(str(clawgym / "clawgym_eval"), TaskSettings())
    for index, key in list(enumerate(catalog.entries))[::8]:
        files = catalog.load(key).files
        plain, shaken = [
            await act(Policy(read), clawgym / "clawgym_eval", name, seed=index, index=index)
            for name in (BASE, perturbed(BASE, PERTURBATIONS))
        ]
        assert (shaken.status, shaken.reward, shaken.changed_files) == (Status.COMPLETED, plain.reward, {}), key


async def test_a_group_shares_its_prompt_and_the_seed_decides_the_faults(tiny_model, task):
    harness, script = f"{BASE}+renamed+schemas", ["Done."]
    first, second = [await play(tiny_model, task, script, harness, seed=seed) for seed in (1, 2)]
    assert token_ids(first.calls, 0) == token_ids(second.calls, 0)

    script = [*[bash("seq 30")] * 8, "Done."]
    one, again, other = [
        observations(await play(tiny_model, task, script, f"{BASE}+timeouts+partial", seed=seed)) for seed in (1, 1, 2)
    ]
    assert one == again != other


def test_tasks_meet_different_names():
    harness = make_harness(f"{BASE}+renamed", HarnessSettings(), ToolSettings())
    names = [frozenset(tool.spec.name for tool in harness.for_task(f"Task {n}").blueprint.tools) for n in range(20)]
    assert len(set(names)) > 15


@given(st.integers(0, 2**63))
def test_the_first_chance_strikes_and_trying_again_works(seed):
    scene = Scene(None, seed, frozenset(), "")
    struck = "".join("x" if scene.strikes("timeouts") else "-" for _ in range(40))
    assert struck.startswith("x-") and "xx" not in struck and struck.count("x") <= MAX_STRIKES


@given(
    st.lists(st.text("abAB_-. 2\u00e9", min_size=1, max_size=70), min_size=1, max_size=8, unique=True), st.integers()
)
def test_any_names_stay_distinct_and_calls_stay_canonical(names, seed):
    parameters = {"type": "object", "properties": {name: {} for name in names}, "required": names}
    behind = [Lookup(ToolSpec(name, "", parameters)) for name in names]
    tools = [ShownTool(tool.spec, tool, dict(zip(names, names, strict=True))) for tool in behind]
    shown = schemas(renamed(tools, Random(seed)), Random(seed))
    assert len({tool.spec.name for tool in shown} - set(names)) == len(names)
    arguments = {name: position for position, name in enumerate(names)}
    for tool in shown:
        call = with_canonical_form(call_for(tool, arguments), shown)
        assert (call.canonical_name, call.canonical_arguments) == (tool.tool.spec.name, arguments)
        assert Draft202012Validator(tool.spec.parameters).is_valid(call.arguments) and len(call.name) <= 64


@dataclasses.dataclass
class Lookup:
    spec: ToolSpec

    async def __call__(self, arguments, sandbox):
        return hs_jax.ToolResult(str(arguments))


async def test_a_schema_with_references_and_alternatives_still_works():
    parameters = {
        "type": "object",
        "properties": {"id": {"$ref": "#/$defs/id"}, "name": {"type": "string"}},
        "anyOf": [{"required": ["id"]}, {"required": ["name"]}],
        "$defs": {"id": {"type": "integer"}},
    }
    lookup = Lookup(ToolSpec("lookup", "", parameters))
    harness = make_harness(f"{BASE}+schemas", HarnessSettings(), ToolSettings(), [lookup])
    *_, shown = tools = harness.for_task("").blueprint.tools
    right, wrong, flat = call_for(shown, {"id": 3}), call_for(shown, {"id": "x"}), ToolCall("", "lookup", {"id": 3})
    validator = Draft202012Validator(shown.spec.parameters)
    assert [validator.is_valid(call.arguments) for call in (right, wrong, flat)] == [True, False, False]
    texts = [(await run_call(call, tools, None, 1000)).text for call in (right, wrong, flat)]
    assert texts[0] == "{'id': 3}" and "integer" in texts[1] and "an object that holds: id, name" in texts[2]


class Mailbox:
    """A suite whose task has a tool of its own, which must be used exactly once, and reads the workspace."""

    name = "mail"
    spec = ToolSpec("send", "Mail a file.", {"type": "object", "properties": {"path": {"type": "string"}}})

    def __init__(self, argument):
        pass

    def ids(self):
        return ["one"]

    def load(self, task_id):
        files = (hs_jax.File("letter.txt", b"Hello\n"),)
        return hs_jax.Task(task_id, "Mail letter.txt.", self.grade, files=files, workspace="/workspace", tools=(self,))

    async def __call__(self, arguments, sandbox):
        await sandbox.run(["sh", "-c", 'cat "$0" >> /tmp/sent', arguments["path"]], seconds=30)
        return hs_jax.ToolResult("The mail is on its way.")

    async def grade(self, task, sandbox, transcript):
        result = await sandbox.run(["cat", "/tmp/sent", "letter.txt"], seconds=30)
        return hs_jax.Grade(float(result.stdout == b"Hello\nHello\n"))


@pytest.mark.parametrize("seed", range(3))
async def test_a_tasks_own_tool_is_perturbed_and_never_acts_unseen(bubblewrap, seed):
    def send(policy):
        while "Error" in (yield policy.call("Mail", "letter.txt")):
            pass

    episode = await act(Policy(send), f"{__file__}:Mailbox", perturbed(BASE, PERTURBATIONS), seed=seed)
    calls = [call for message in episode.messages for call in message.tool_calls]
    assert (episode.reward, episode.changed_files, len(calls)) == (1, {}, 3)
    assert calls[0].name != "send"
    assert (calls[0].canonical_name, calls[0].canonical_arguments) == ("send", {"path": "letter.txt"})


async def test_a_call_that_times_out_sometimes_took_effect(tiny_model, task):
    script = [bash("echo marmalade > answer.txt"), "Done."]
    episodes = [await play(tiny_model, task, script, f"{BASE}+timeouts", seed=seed) for seed in range(4)]
    assert {episode.reward for episode in episodes} == {0, 1}
    assert len({observations(episode)[0] for episode in episodes}) == 1


async def test_only_the_new_place_is_graded_and_its_path_keeps_working(tiny_model, task):
    def script(*lines):
        return [bash("true"), *map(bash, lines), "Done."]

    old = await play(tiny_model, task, script(f"ls -A; echo marmalade > {WORKSPACE}/answer.txt"), f"{BASE}+moved")
    assert (old.reward, old.changed_files, observations(old)[1]) == (0, {}, "MOVED.txt")
    link = "cd /root/project-*; mkdir out; echo marmalade > out/real; chmod a-w out; ln -s $PWD/out/real answer.txt"
    assert (await play(tiny_model, task, script(link), f"{BASE}+moved")).reward == 1


SOLVE_MID_CALL = "cd /root/project-*; cat notes/source.txt; echo marmalade > answer.txt"


async def test_the_workspace_is_put_back_after_a_limit(tiny_model, task):
    script = [bash(f"{SOLVE_MID_CALL}; head -c 20M /dev/zero > /tmp/big; sleep 60"), "Done."]
    episode = await play(tiny_model, task, script, f"{BASE}+stale+moved", {"sandbox.disk_mb": 4})
    assert (episode.status, episode.reward, episode.changed_files) == (Status.DISK_LIMIT, 1, {"answer.txt": "added"})


async def test_the_workspace_is_put_back_when_time_is_up_during_a_call(sandbox):
    def hang(policy):
        yield policy.call("bash", f"{SOLVE_MID_CALL}; echo > /tmp/started; sleep 60")

    await put_files(sandbox, [hs_jax.File("notes/source.txt", b"WORD=marmalade\n")])
    await sandbox.run(["mkfifo", "/tmp/started"], seconds=30)
    before, chat = await snapshot(sandbox), make_chat(Policy(hang), None, make_budget(None, RolloutSettings()), 0)
    harness = make_harness(f"{BASE}+stale+moved", HarnessSettings(), ToolSettings())
    running = asyncio.create_task(
        harness.run(hs_jax.Session(prompt="Work.", chat=chat, sandbox=sandbox, seed=0, max_turns=5, endpoint=None))
    )
    await sandbox.run(["cat", "/tmp/started"], seconds=60)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert changes(before, await snapshot(sandbox)) == {"answer.txt": "added"}


class Diary:
    """A suite whose task has a follow-up. It pays if both prompts added their line, and the input is still there."""

    name = "diary"

    def __init__(self, argument):
        pass

    def ids(self):
        return ["one"]

    def load(self, task_id):
        files, more = (hs_jax.File("input.txt", b"input\n"),), (FollowUp("Add another."),)
        return hs_jax.Task(task_id, "Add a line.", self.grade, files=files, follow_ups=more)

    async def grade(self, task, sandbox, transcript):
        result = await sandbox.run(["cat", "input.txt", "diary.txt"], seconds=30)
        return hs_jax.Grade(float(result.stdout == b"input\none\ntwo\n"))


def keep_a_diary(policy):
    for word in ("one", "two"):
        yield from policy.shell("true")
        yield from policy.shell(f"echo {word} >> diary.txt")
        yield None


async def test_a_follow_up_keeps_the_names_and_the_work(bubblewrap):
    policy = Policy(keep_a_diary)
    episode = await act(policy, f"{__file__}:Diary", f"{BASE}+renamed+schemas+moved")
    assert (episode.reward, episode.changed_files) == (1, {"diary.txt": "added"})
    assert policy.requests[0].tools == policy.requests[-1].tools


async def test_a_move_that_breaks_off_loses_nothing(bubblewrap, monkeypatch):
    """The follow-up's move carries one file over and half of another, as on a disk that the policy has filled."""
    half = 'rm "$2"; mkdir "$2"; mv "$1/input.txt" "$2"; echo o > "$2/diary.txt"; exit 1'
    monkeypatch.setattr(environment, "_MOVE", f'if [ -L "$2" ]; then {half}; fi\n{environment._MOVE}')

    def stay(policy):
        yield from policy.shell("echo one >> diary.txt")
        yield None
        yield policy.call("bash", "echo two >> diary.txt")

    episode = await act(Policy(stay), f"{__file__}:Diary", f"{BASE}+moved")
    assert (episode.reward, episode.changed_files) == (1, {"diary.txt": "added"})


def without_a_shell(blueprint):
    return dataclasses.replace(blueprint, tools=blueprint.tools[1:])


def test_shell_only_needs_a_shell():
    settings = HarnessSettings(components=f"{__file__}:without_a_shell")
    with pytest.raises(UserError, match="needs the tool execute_bash"):
        preview(make_harness(f"{BASE}+shell-only", settings, ToolSettings()))


def test_harness_show_prints_the_perturbed_tools_and_messages(capsys):
    assert main(["harness", "show", "base+timeouts+renamed"]) == 0
    shown = capsys.readouterr().out
    assert f"# {BASE}+renamed+timeouts" in shown and "the call timed out" in shown and "execute_bash" not in shown
