"""The SmolLM2 study's result files, and what the repository says of them."""

import json
import shutil
from pathlib import Path

from hs_jax.cli.main import main

ROOT = Path(__file__).parents[3]
RESULTS = ROOT / "results/smollm2_study"


def summary_in(folder):
    return json.loads((folder / "study.json").read_text(), parse_float=lambda number: round(float(number), 6))


def test_the_table_and_the_figure_come_from_result_files_that_follow_the_config(tmp_path, capsys):
    copy = shutil.copytree(RESULTS, tmp_path / "study", ignore=shutil.ignore_patterns("study.*"))
    assert main(["study", "--config=smollm2_study", "--redraw", f"--workdir={copy}"]) == 0
    assert "Not finished" not in capsys.readouterr().err
    for name in ("study.md", "study.svg"):
        assert (copy / name).read_text() == (RESULTS / name).read_text()
    assert summary_in(copy) == summary_in(RESULTS)
    assert not [note for note in summary_in(copy)["notes"] if "COMPARE" in note]


def test_the_manual_quotes_the_results():
    arms = {name: arm["evaluations"] for name, arm in summary_in(RESULTS)["arms"].items()}
    readme, manual = (" ".join((ROOT / page).read_text().split()) for page in ("README.md", "docs/experiments.md"))

    start, single, many = (100 * arms[name]["held out"]["score"]["value"] for name in ("no-rl", "single", "train18"))
    assert f"from {start:.1f} to {many:.1f}, and under one harness to {single:.1f}." in readme

    own = (arms["single"]["base"], arms["train18"]["train18"], arms["bandit"]["train18"])
    gains = [seed for evaluation in own for seed in evaluation["differences"]["no-rl"]["seeds"].values()]
    assert len(gains) == 9 and all(gain["over_tasks"][0] > 0 for gain in gains)
    assert f"gains at least {100 * min(gain['value'] for gain in gains):.1f} points" in manual

    lead = arms["train18"]["held out"]["differences"]["single"]
    points = (100 * x for x in (lead["value"], *lead["interval"]))
    assert "`train18` is {:.1f} ahead of `single` ({:.1f} to {:.1f} over seeds)".format(*points) in manual

    bandit = arms["bandit"]["held out"]["differences"]["train18"]
    points = (-100 * x for x in (bandit["value"], *reversed(bandit["interval"])))
    assert "HarnessBandit is {:.1f} behind `train18` ({:.1f} to {:.1f} over seeds)".format(*points) in manual
