import json
import re

from hs_jax.analysis.summary import summarise
from hs_jax.cli.main import main
from hs_jax.jobs.evaluation.tables import summary_table
from hs_jax.workdir.layout import Result
from tests.support.endpoint import completion, serving
from tests.support.tasks import write_task

BASE = "S0T0O0C0W0"
GRADER = """
import hs_jax

async def grade(task, *rest):
    own = {f"{task.prompt} {number}": 1.0 for number in range(10)}
    return hs_jax.Grade(0.275, {"correct": float(task.prompt == "a"), **own})
"""


def cells(table):
    return [re.split(r"\s{2,}", line.strip()) for line in table.splitlines()]


def test_the_table_names_the_checkpoint_and_tells_the_mean_from_the_pass_rates():
    def table(runs):
        results = [Result("s/a", BASE, run, "completed", reward) for run, reward in enumerate([0.275, 1][:runs])]
        return cells(summary_table({"model": "runs/a", "step": 20} | summarise(results, ["s/a"], [BASE], runs, 1)))

    assert table(1)[:3] == [
        ["Model: runs/a, step 20"],
        ["mean score", "95% interval", "passed", "not scored"],
        [BASE, "27.5", "-", "0.0", "0"],
    ]
    assert table(2)[1][2:4] == ["any of 2 passed", "all 2 passed"] and table(2)[2][3:5] == ["100.0", "0.0"]
    assert "pass@" not in str(table(2)).lower()


def test_an_evaluation_has_sub_scores_overall_and_by_task_set(tmp_path, bubblewrap, capsys):
    for suite, name in ("xa", "xb", "yc"):
        write_task(tmp_path / suite / name, name)
    (tmp_path / "mine.py").write_text(GRADER)
    with serving(lambda body: completion("Done.")) as (url, _):
        words = ["eval", f"--endpoint={url}", "--endpoint-model=m", f"--workdir={tmp_path}/run", f"--harnesses={BASE}"]
        words += [f"--tasks={tmp_path}/x,{tmp_path}/y", f"--config.tasks.grader={tmp_path}/mine.py:grade"]
        assert main(words) == 0
        printed, summary = capsys.readouterr().out, json.loads((tmp_path / "run" / "summary.json").read_text())
        assert main([*words, "--limit=1"]) == 0
    assert printed.startswith("Model: m\n") and "19 more sub-scores" in printed
    assert ["correct", "33.3", "50.0", "0.0", "3"] in cells(printed)
    assert (len(summary["scores"]), summary["suites"]["x"]["score_episodes"]["correct"]) == (31, 2)
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["scores"]["correct"] == 1
