import asyncio
import re
from typing import Literal

import pytest
from transformers.utils import get_json_schema

from hs_jax.acting.plain.schema import describe
from hs_jax.acting.rollout.episode import run_episode
from hs_jax.acting.rollout.pool import plan_episodes
from hs_jax.cli.main import main
from hs_jax.core.design.sets import parse_set
from hs_jax.core.protocols import Assignment
from tests.support.endpoint import completion, serving
from tests.support.own_code import ROW, Script, play, problem
from tests.support.runs import flags
from tests.support.scripted import observations, settings_with
from tests.support.suites import spec_of

CALCULATE = '''
def calculate(expression: str) -> str:
    """Evaluate an arithmetic expression."""
    return str(sum(map(int, expression.split("+"))))
'''


def calculating(request):
    [tool] = [tool for tool in request.tools if tool.description == "Evaluate an arithmetic expression."]
    return tool.name, {tool.parameters["required"][0]: "2+3"}


def test_the_schema_is_the_one_that_transformers_makes():
    def book(city: str, nights: int, rooms: list[str], view: Literal["sea", "yard"], price: float, late: bool):
        """Book a hotel.

        Args:
            city: Where.
            nights: How long.
            rooms: Which.
            view: Onto what.
            price: At most.
            late: Whether after ten.
        """

    assert vars(describe(book)[0]) == get_json_schema(book)["function"]


@pytest.mark.parametrize("harnesses", ["cover3", pytest.param("all243", marks=pytest.mark.ci)])
async def test_a_question_with_a_tool_works_without_a_sandbox_or_a_word_of_one(tmp_path, harnesses):
    overrides = problem(tmp_path, CALCULATE, tools__extra="mine:calculate", harnesses__compact_after_c2=1)

    def answer(request):
        results = [message.content for message in request.messages if message.role == "tool"]
        if "Write a summary" in request.messages[-1].content:
            return "I added."
        return calculating(request) if len(script.requests) < 6 else re.search("(?m)^5$", results[-1])[0]

    for name in parse_set(harnesses):
        episode = await play(overrides, script := Script(answer), name)
        assert (episode.reward, episode.status) == (1, "completed"), (name, episode.error)
        said = "\n".join(message.content for message in episode.messages)
        assert not re.search(r"(?i)workspace|\bfiles?\b|linux|/tmp", said), name
        assert len(script.requests[0].tools) == (1 if "T0" in name else 4)
        assert "C2" not in name or "I added." in said


async def test_a_question_alone_is_offered_no_tool_and_told_of_none(tmp_path):
    for name in parse_set("train18"):
        episode = await play(problem(tmp_path), script := Script("5"), name)
        assert episode.reward == 1 and not script.requests[0].tools
        assert not any("tool" in message.content.lower() for message in episode.messages), name


def test_harness_show_prints_what_the_first_task_is_shown(tmp_path, capsys):
    overrides = problem(tmp_path, CALCULATE, tasks__train=f"{tmp_path}/rows.jsonl@tools=mine:calculate")
    assert main(["harness", "show", "base", *flags(overrides)]) == 0
    shown = capsys.readouterr().out
    assert "Evaluate an arithmetic expression." in shown and "workspace" not in shown


async def test_the_user_chooses_the_built_in_tools(tmp_path, bubblewrap):
    overrides = problem(tmp_path, tools__builtin="code_interpreter", sandbox__plugin="")
    episode = await play(overrides, script := Script(("code_interpreter", {"code": "print(2+3)"}), "5"))
    assert [tool.name for tool in script.requests[0].tools] == ["code_interpreter"] and observations(episode) == ["5"]
    await play(overrides | {"tasks.train": "builtin:test", "tools.builtin": "none"}, script := Script("5"))
    assert script.requests[0].tools == ()


async def test_arguments_arrive_as_their_types_and_results_become_text(tmp_path):
    code = """
    from __future__ import annotations
    import dataclasses, enum
    class Unit(enum.Enum):
        KM = "km"
    @dataclasses.dataclass
    class Point:
        x: int
    async def move(to: Point, unit: Unit, by: int | None = None):
        return {"x": to.x, "unit": unit.name, "by": by, "é": None}
    def ping() -> None:
        assert not globals().get("PINGED"), "It was called to see what it is."
        globals()["PINGED"] = True
    def now():
        return 12
    """
    calls = [("move", {"to": {"x": 1}, "unit": "km"}), ("move", {"to": {}, "unit": "km"}), ("ping", {}), ("now", {})]
    episode = await play(problem(tmp_path, code, tools__extra="mine:move,mine:ping,mine:now"), Script(*calls, "5"))
    expected = ['{"x":1,"unit":"KM","by":null,"é":null}', "Error: to: 'x' is a required property.", "OK", "12"]
    assert observations(episode) == expected


async def test_the_model_hears_of_an_exception_and_the_user_of_its_line(tmp_path):
    overrides = problem(tmp_path, CALCULATE, tools__extra="mine:calculate")
    episode = await play(overrides, Script(("calculate", {"expression": "two"}), "5"))
    assert episode.reward == 1 and observations(episode)[0].startswith("Error: ValueError: invalid literal")
    assert "mine.py" not in observations(episode)[0] and f"{tmp_path}/mine.py, line 4" in episode.error
    assert not (await play(overrides, Script("5"))).error


def test_an_evaluation_needs_no_sandbox_and_tells_of_a_tools_exception_once(tmp_path, capsys):
    def answer(body):
        is_first = body["messages"][-1]["role"] == "user"
        return completion(calls=[("calculate", '{"expression": "two"}')]) if is_first else completion("5")

    overrides = problem(tmp_path, CALCULATE, [ROW] * 3, tools__extra="mine:calculate")
    with serving(answer) as (url, _):
        where = [f"--endpoint={url}", "--endpoint-model=m", f"--workdir={tmp_path}/run"]
        assert main(["eval", f"--tasks={tmp_path}/rows.jsonl", "--harnesses=base", *where, *flags(overrides)]) == 0
    assert capsys.readouterr().err.count("mine.py, line 4") == 1


async def test_a_tool_that_blocks_holds_up_no_other_episode_and_is_given_up(tmp_path):
    code = "import threading\nBOTH = threading.Barrier(2)\ndef meet() -> str:\n    BOTH.wait(5)\n    return 'met'\n"
    overrides = problem(tmp_path, code, tools__extra="mine:meet")
    both = await asyncio.gather(*(play(overrides, Script(("meet", {}), "5")) for _ in range(2)))
    assert [observations(episode) for episode in both] == [["met"]] * 2
    alone = await play(overrides | {"tools.command_seconds": 0.05}, Script(("meet", {}), "5"))
    assert observations(alone) == ["Error: the call was stopped after 0.05 seconds."] and alone.reward == 1


async def test_a_function_that_names_the_sandbox_gets_one(tmp_path, bubblewrap):
    code = """
    async def keep(text: str, sandbox):
        await sandbox.run(["tee", "kept"], seconds=10, stdin=text.encode())
    async def reward(sandbox, answer):
        return (await sandbox.run(["cat", "kept"], seconds=10)).stdout.decode() == answer
    """
    overrides = problem(tmp_path, code, tools__extra="mine:keep", sandbox__plugin="")
    assert (await play(overrides, script := Script(("keep", {"text": "5"}), "Done."))).reward == 1
    assert list(script.requests[0].tools[0].parameters["properties"]) == ["text"]


COUNTER = """
import hs_jax
class Counter:
    spec = hs_jax.ToolSpec("count", "Count.", {"type": "object", "properties": {}})
    calls = 0
    async def __call__(self, arguments, sandbox):
        self.calls += 1
        return hs_jax.ToolResult(str(self.calls))
def make_counter():
    return Counter()
def reward(state):
    return state.calls
"""
ENVIRONMENT = """
class Counter:
    def __init__(self, marks):
        self.marks = marks
    def reset(self, answer, **row):
        return f" Count to {answer}."
    def count(self):
        self.marks.append(1)
        return len(self.marks)
    def _secret(self): ...
    @property
    def calls(self):
        return len(self.marks)
def reward(state, marks):
    return state.calls - len(marks)
"""


@pytest.mark.parametrize(("code", "name"), [(COUNTER, "Counter"), (COUNTER, "make_counter"), (ENVIRONMENT, "Counter")])
async def test_each_rollout_has_its_own_state_and_the_reward_reads_it(tmp_path, code, name):
    overrides = problem(tmp_path, code, [ROW | {"marks": []}], tools__extra=f"mine:{name}")
    scripts = [Script(*[("count", {})] * calls, "Done.") for calls in (1, 3, 2)]
    episodes = await asyncio.gather(*(play(overrides, script) for script in scripts))
    assert [episode.reward for episode in episodes] == [1, 3, 2]
    assert observations(episodes[1]) == ["1", "2", "3"]
    assert [tool.name for tool in scripts[0].requests[0].tools] == ["count"]
    assert episodes[0].messages[1].content == "What is 2+3?" + " Count to 5." * (code == ENVIRONMENT)


async def test_a_group_meets_one_problem_and_each_environment_is_closed(tmp_path):
    code = f"""
    import numpy, pathlib
    class Game:
        spec = None
        def reset(self, seed):
            self.secret = numpy.random.RandomState(seed).randint(10**6, size=1)
        def peek(self): return self.secret
        def close(self):
            with open("{tmp_path}/closed", "a") as file: file.write("x")
    """
    settings = settings_with(problem(tmp_path, code, tools__extra="mine:Game", rollout__group_size=3))
    environment, secrets = spec_of(settings.tasks.train, settings).environment, []
    for step in (1, 2):
        specs = plan_episodes([Assignment("rows/row_00000", "S0T0O0C0W0")], step, 0, environment)
        secrets.append({observations(await run_episode(spec, Script(("peek", {}), "5")))[0] for spec in specs})
    assert [len(seen) for seen in secrets] == [1, 1] and secrets[0] != secrets[1]
    assert re.fullmatch(r"\[\d+\]", secrets[0].pop()) and (tmp_path / "closed").read_text() == "x" * 6


@pytest.mark.parametrize("name", ["Cart", "add"])
def test_state_that_rollouts_would_share_is_warned_of(tmp_path, capsys, name):
    code = "class Cart:\n    items = []\n    def add(self, item: str): ...\nadd = Cart().add\n"
    assert main(["harness", "show", "base", *flags(problem(tmp_path, code, tools__extra=f"mine:{name}"))]) == 0
    assert "All rollouts share" in capsys.readouterr().err


async def test_a_suite_can_give_its_tasks_functions_and_no_workspace(tmp_path):
    code = """
    import hs_jax
    class Suite:
        name = "own"
        def __init__(self, argument): ...
        def ids(self): return ["a"]
        def load(self, id):
            notes = []
            def note(text: str): notes.append(text)
            return hs_jax.Task(id, "Go.", lambda completion: len(notes), tools=(note,), workspace="")
    """
    overrides = problem(tmp_path, code, tasks__train="mine:Suite", tasks__grader="")
    assert [(await play(overrides, Script(("note", {"text": "a"}), "Done."))).reward for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    ("code", "overrides", "message"),
    [
        ("import socket\ndef f(s: socket.socket): ...\n", {"tools__extra": "mine:f"}, "cannot write as JSON"),
        ("class A:\n def a(s): ...\nclass B:\n def b(s): ...\n", {"tools__extra": "mine:A,mine:B"}, "are two"),
        ("class A:\n def __init__(s, db): ...\n def a(s): ...\n", {"tools__extra": "mine:A"}, "line 1: A takes db"),
        ("class A:\n def __init__(s):\n  1/0\n def a(s): ...\n", {"tools__extra": "mine:A"}, "mine.py, line 3"),
        ("", {"tools__builtin": "execute_bsh"}, "Did you mean execute_bash?"),
        ("", {"harnesses__train": "base+moved"}, "+moved changes the workspace"),
    ],
)
def test_a_mistake_is_told_before_any_model_loads(tmp_path, capsys, code, overrides, message):
    given = problem(tmp_path, code, model__path="nano", **overrides)
    assert main(["train", *flags(given), f"--workdir={tmp_path}/run"]) == 2
    assert message in capsys.readouterr().err
