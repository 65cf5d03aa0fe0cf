import re

import pytest

from hs_jax.cli.main import main
from tests.support.endpoint import completion, serving
from tests.support.own_code import ROW, Script, play, problem
from tests.support.runs import flags
from tests.support.scripted import ScriptedEngine

ALARM = """
import contextlib, signal
def reward(completion):
    with contextlib.suppress(Exception):
        signal.signal(signal.SIGALRM, print)
    return 0
"""
CHAT = [{"role": "user", "content": "What is 2+3?"}]


@pytest.mark.parametrize(
    ("code", "reward", "scores"),
    [
        ("def reward(completion, answer): return answer in completion", 1, {}),
        ("async def reward(answer, question, completion): return len(question)", 12, {}),
        ("def reward(completion, /, answer: int, *, scale=2): return answer * scale", 10, {}),
        ("def reward(completion, **row): return {'correct': row['answer'] == '5', 'bonus': 0}", 0.5, None),
        ("def reward(completion): return {'reward': 3, 'correct': 0, 'skipped': None}", 3, {"correct": 0}),
        ("def reward(messages): return len(messages)", 3, {}),
        ("def reward(task, messages, question): return task.metadata['answer']", 5, {}),
        ("from neighbour import SEVEN\ndef reward(completion): return SEVEN", 7, {}),
        ("import hs_jax\ndef reward(completion): return hs_jax.Grade(2, {'a': 1})", 2, {"a": 1}),
    ],
)
async def test_a_reward_takes_what_it_names_and_returns_a_number_or_scores(tmp_path, code, reward, scores):
    (tmp_path / "neighbour.py").write_text("SEVEN = 7")
    episode = await play(problem(tmp_path, code, tasks__train=f"table:{tmp_path}/rows.jsonl"), Script("It is 5."))
    assert (episode.reward, episode.grade.crashed) == (reward, False), episode.error
    assert episode.grade.scores == ({"correct": 1, "bonus": 0} if scores is None else scores)


async def test_a_reward_and_a_row_in_verls_form(tmp_path):
    code = """
    def reward(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": float(solution_str == ground_truth), "index": extra_info["index"], "pred": solution_str}
    """
    row = {"data_source": "d", "prompt": CHAT, "reward_model": {"ground_truth": "5"}, "extra_info": {"index": 7}}
    episode = await play(problem(tmp_path, code, [row]), Script("5"))
    assert (episode.reward, episode.grade.scores) == (1, {"index": 7})
    assert episode.grade.output == "pred: 5"
    assert (await play(problem(tmp_path, rows=[row]), Script("5"))).reward == 1


@pytest.mark.ci
@pytest.mark.parametrize(("reply", "reward"), [("<think>\nhm\n</think>\n5", 1), ("5", 0)])
async def test_a_reward_that_trl_ships_sees_the_thought(tmp_path, tiny_model, reply, reward):
    overrides = problem(tmp_path, rows=[{"prompt": CHAT}], tasks__grader="trl.rewards:think_format_reward")
    episode = await play(overrides, ScriptedEngine(tiny_model, [reply]), model=tiny_model)
    assert episode.reward == reward and episode.messages[-1].content == "5"


async def test_a_batched_reward_sees_the_calls_and_the_answer_but_not_a_plan(tmp_path):
    code = """
    def ping() -> str: return "pong"
    def reward(completions, **columns):
        return [[message["content"] for message in completions[0]] == ["", "pong", "5"]]
    """
    overrides = problem(tmp_path, code, [{"prompt": CHAT}], tools__extra="mine:ping")
    assert (await play(overrides, Script("My plan.", ("ping", {}), "5"), "S0T0O0C0W1")).reward == 1


async def test_a_column_never_stands_in_for_what_the_model_said(tmp_path):
    code = "def reward(completion, messages): return completion + messages[-1]['content'] == 'nono'"
    row = ROW | {"completion": "5", "messages": [{"role": "assistant", "content": "5"}]}
    assert (await play(problem(tmp_path, code, [row]), Script("no"))).reward == 1


@pytest.mark.parametrize("code", ["def reward(a, b, c): return a == b", "def reward(*arguments): return 0.0"])
async def test_a_reward_that_was_taken_for_a_grader_gives_no_score(tmp_path, code):
    episode = await play(problem(tmp_path, code), Script("5"))
    assert episode.reward is None and "calls the reply `completion`" in episode.error


async def test_a_batched_reward_gets_lists_and_a_column_goes_before_our_name(tmp_path):
    code = """
    def reward(prompts, completions, task, **columns):
        assert (prompts, completions, task, columns["answer"]) == (["What is 2+3?"], ["5"], ["sums"], ["5"])
        return [0.25]
    """
    assert (await play(problem(tmp_path, code, [ROW | {"task": "sums"}]), Script("5"))).reward == 0.25


async def test_a_reply_that_breaks_the_reward_scores_0_and_the_users_line_is_shown(tmp_path):
    episode = await play(problem(tmp_path, "def reward(completion):\n    return float(completion)"), Script("five"))
    assert (episode.reward, episode.grade.crashed) == (0, True)
    assert "ValueError" in episode.grade.output and f"{tmp_path}/mine.py, line 2" in episode.grade.output


@pytest.mark.parametrize("signature", ["def reward(completion)", "async def reward(a, b, c)"])
async def test_any_other_exception_leaves_no_score_and_shows_only_the_users_lines(tmp_path, signature):
    code = f"def ask():\n    raise ConnectionError('down')\n{signature}:\n    return ask()"
    episode = await play(problem(tmp_path, code), Script("5"))
    assert episode.reward is None
    assert episode.error.startswith(f"ConnectionError: down ({tmp_path}/mine.py, line 2)")
    assert "return ask()" in episode.error and "hs_jax/" not in episode.error


@pytest.mark.parametrize("value", ["None", "float('nan')", "{'a': 'b'}", "{}", "[1, 2]", "sys.exit(3)"])
async def test_what_is_no_score_is_told(tmp_path, value):
    episode = await play(problem(tmp_path, f"import sys\ndef reward(completion): return {value}"), Script("5"))
    assert (episode.reward, episode.grade.crashed, bool(episode.grade.output)) == (0, True, True)


async def test_a_reward_that_blocks_is_given_up(tmp_path):
    code = "import threading\ndef reward(completion): threading.Event().wait(5)"
    episode = await play(problem(tmp_path, code, tasks__grader_seconds=0.05), Script("5"))
    assert episode.grade.crashed and "tasks.grader_seconds" in episode.grade.output


@pytest.mark.parametrize(
    ("code", "rows", "message"),
    [
        ("def reward(completion, anwser): ...", [ROW], "rows.jsonl, line 1: reward takes anwser.*Did you mean answer?"),
        ("def reward(response, label, question): ...", [{"prompt": "?", "label": 1}], "reward takes response"),
        (ALARM, [ROW], "signal.signal.*parsing_timeout=None"),
        ("", [ROW, {"question": "?"}], "rows.jsonl, line 2: reward takes answer"),
        ("def reward(answer: int): ...", [ROW | {"answer": "five"}], "takes answer as int, and it is 'five'"),
        ("def reward(completion):\n    return re.match('a', completion)", [ROW], r"NameError.*mine.py, line 2"),
    ],
)
def test_a_mistake_is_told_before_any_model_loads(tmp_path, capsys, code, rows, message):
    overrides = problem(tmp_path, code, rows, model__path="nano")
    assert main(["train", *flags(overrides), f"--workdir={tmp_path}/run"]) == 2
    assert re.search(message, capsys.readouterr().err) and not (tmp_path / "run").exists()


def test_tasks_check_gives_a_grader_an_empty_reply(tmp_path, capsys):
    code = "from hs_jax import *\nasync def reward(t, s, said): return Grade(said[-1] == Message('assistant', ''))"
    overrides = problem(tmp_path, code)
    assert main(["tasks", "check", overrides["tasks.train"], *flags(overrides)]) == 0
    assert "Doing nothing earns 1.0000" in capsys.readouterr().out


def test_tasks_check_refuses_a_reward_that_needs_the_main_thread(tmp_path, capsys):
    overrides = problem(tmp_path, ALARM)
    assert main(["tasks", "check", overrides["tasks.train"], *flags(overrides)]) == 2
    assert "signal.signal" in capsys.readouterr().err


def test_tasks_check_shows_the_line_of_a_grader_that_raises(tmp_path, capsys):
    overrides = problem(tmp_path, "async def reward(t, s, said):\n    return said[9]")
    assert main(["tasks", "check", overrides["tasks.train"], *flags(overrides)]) == 1
    told = capsys.readouterr().err
    assert "mine.py, line 2" in told and "hs_jax/" not in told


def test_an_edited_reward_is_told_on_a_resume_and_in_a_comparison(tmp_path, capsys):
    def evaluate(code, workdir):
        given = [*flags(problem(tmp_path, code)), f"--tasks={tmp_path}/rows.jsonl", "--harnesses=base"]
        assert main(["eval", f"--endpoint={url}", "--endpoint-model=m", f"--workdir={tmp_path / workdir}", *given]) == 0

    with serving(lambda body: completion("4")) as (url, _):
        evaluate("", "a")
        evaluate("def reward(completion): return 0.5", "b")
        assert main(["report", str(tmp_path / "a"), str(tmp_path / "b"), f"--out={tmp_path}/both.html"]) == 0
        assert re.search("NOT like for like.*mine.py:reward was edited", " ".join(capsys.readouterr().out.split()))
        evaluate("", "b")
        assert "mine.py:reward was edited" in capsys.readouterr().err
