import json

import pytest

import hs_jax
from hs_jax.acting.tasks.scores import bench_score, last_line_score, wrapper_score
from hs_jax.analysis.summary import summarise
from hs_jax.cli.main import main
from hs_jax.workdir.layout import Result
from tests.support.suites import Moves, attempt, write_pinchbench
from tests.support.tasks import write_task


def score(scored):
    return scored and scored[0]


@pytest.mark.parametrize(
    ("stdout", "wrapper", "bench"),
    [
        ('{"a": 1.0, "b": 0.0}', 0.5, 0.5),
        ('{"reward": 0.0, "exists": true, "valid": true, "right": false}', 0.5, 0.0),
        ("0.25\n", 0.25, 0.25),
        ("7", 7, 7),
        *((text, None, None) for text in ("null", '"1.0"', "[1.0]", "{}", "NaN", "-Infinity", "1e999", "1e308")),
        *((f'{{"a": 1, "b": {part}}}', None, None) for part in ("NaN", "Infinity", "1e308")),
        ('log line\n{"a": 1}', None, 1),
        ('{"a": 1, "note": "fine"}', None, 1),
        ("", None, None),
        ('File "check.py", line 12', None, None),
    ],
)
def test_the_two_formulas(stdout, wrapper, bench):
    assert (score(wrapper_score(stdout)), score(bench_score(stdout, ""))) == (wrapper, bench)


def test_a_tasks_own_script_is_read_by_its_last_line():
    assert [score(last_line_score(text)) for text in ("log\n0.5\n\n", "0.5\nlog", "inf")] == [0.5, None, None]


def test_a_check_counts_what_is_no_score_as_a_crash(tmp_path, bubblewrap, capsys):
    for name, printed in zip("abc", ("null", "1e308", "1e308"), strict=True):
        write_task(tmp_path / name, checker=f"print({printed!r})")
    assert main(["tasks", "check", str(tmp_path)]) == 1
    out, err = capsys.readouterr()
    assert "3 grader_crashed" in out and "A score is a number from -1e+15 to 1e+15" in err


async def gives_what_the_reply_says(task, sandbox, transcript):
    value = json.loads(transcript[-1].content)
    return hs_jax.Grade(value, {"sound": 1, "part": value})


@pytest.mark.parametrize("reply", ["NaN", "1e308", "null", "[1]"])
async def test_a_plugin_that_gives_no_score_is_counted_and_told(tmp_path, bubblewrap, reply):
    overrides = {"tasks.grader": f"{__file__}:gives_what_the_reply_says"}
    grade = (await attempt(write_task(tmp_path / "a"), Moves(reply), overrides)).grade
    assert (grade.reward, grade.crashed, grade.scores) == (0, True, {"sound": 1})
    assert f"The reward is {json.loads(reply)}." in grade.output


@pytest.mark.parametrize("returned", ["None", "{'a': 1e308, 'b': 1e308}"])
async def test_a_pinchbench_checker_that_gives_no_score_is_counted(tmp_path, bubblewrap, returned):
    task = write_pinchbench(tmp_path) / "tasks/task_code.md"
    task.write_text(task.read_text().replace('print("{noise}")', f"return {returned}"))
    grade = (await attempt(tmp_path, Moves("Done."))).grade
    assert (grade.reward, grade.crashed, "That is no score" in grade.output) == (0, True, True)


def test_a_stored_reward_that_is_no_score_leaves_the_summary_finite():
    results = [Result(task, "h", 0, "completed", reward) for task, reward in zip("abc", (1e308, 1e308, 1), strict=True)]
    assert summarise(results, "abc", "h", 1, 1.0)["pass_at_1"]["value"] == pytest.approx(1 / 3)
