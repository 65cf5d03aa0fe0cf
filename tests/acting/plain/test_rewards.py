import re

import pytest

from hs_jax.cli.main import main
from tests.support.own_code import ROW, Script, play, problem
from tests.support.runs import flags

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
        ("def reward(task, sandbox, transcript): return task.metadata['answer']", 5, {}),
        ("import hs_jax\ndef reward(completion): return hs_jax.Grade(2, {'a': 1})", 2, {"a": 1}),
    ],
)
async def test_a_reward_takes_what_it_names_and_returns_a_number_or_scores(tmp_path, code, reward, scores):
    episode = await play(problem(tmp_path, code, tasks__train=f"table:{tmp_path}/rows.jsonl"), Script("It is 5."))
    assert (episode.reward, episode.grade.crashed) == (reward, False), episode.error
    assert episode.grade.scores == ({"correct": 1, "bonus": 0} if scores is None else scores)


async def test_a_reward_and_a_row_in_verls_form(tmp_path):
    code = """
    def reward(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": float(solution_str == ground_truth), "index": extra_info["index"], "pred": solution_str + "?"}
    """
    row = {"data_source": "d", "prompt": CHAT, "reward_model": {"ground_truth": "5"}, "extra_info": {"index": 7}}
    episode = await play(problem(tmp_path, code, [row]), Script("5"))
    assert (episode.reward, episode.grade.scores) == (1, {"index": 7})
    assert "pred is left out" in episode.grade.output
    assert (await play(problem(tmp_path, rows=[row]), Script("5"))).reward == 1


@pytest.mark.ci
@pytest.mark.parametrize(("reply", "reward"), [("<think>\nhm\n</think>\n5", 1), ("5", 0)])
async def test_a_reward_that_trl_ships(tmp_path, reply, reward):
    overrides = problem(tmp_path, rows=[{"prompt": CHAT}], tasks__grader="trl.rewards:think_format_reward")
    assert (await play(overrides, Script(reply))).reward == reward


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
    code = "async def reward(t, s, said): return [(m.role, m.content) for m in said][-1] == ('assistant', '')"
    overrides = problem(tmp_path, code)
    assert main(["tasks", "check", overrides["tasks.train"], *flags(overrides)]) == 0
    assert "Doing nothing earns 1.0000" in capsys.readouterr().out


def test_tasks_check_shows_the_line_of_a_grader_that_raises(tmp_path, capsys):
    overrides = problem(tmp_path, "async def reward(t, s, said):\n    return said[9]")
    assert main(["tasks", "check", overrides["tasks.train"], *flags(overrides)]) == 1
    told = capsys.readouterr().err
    assert "mine.py, line 2" in told and "hs_jax/" not in told
