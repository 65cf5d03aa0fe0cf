"""Work that the first release began: a study of two seeds, and a run and an evaluation that SIGKILL ended.

`killed_run` had logged step 3 of 4, and its checkpoint is of step 2. `killed_eval` had 4 of its 8 episodes.
All use the model of `stored_v1`.
"""

import json
import shutil
from pathlib import Path

import pytest

import hs_jax
from hs_jax.cli.main import main
from hs_jax.core.config import flatten
from tests.support.runs import metrics, using_devices

HERE = Path(__file__).parent
STUDY = ["study", "--config=study.py", "--workdir=study"]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "stored_v1_unfinished", tmp_path / "copy"))
    shutil.copytree(HERE / "stored_v1/model", "model")


def read(path):
    return json.loads(Path(path).read_text())


def assert_same_figures(now, then):
    """Later releases may add figures."""
    now, then = flatten(now), flatten(then)
    assert {key: now[key] for key in then} == {key: pytest.approx(value) for key, value in then.items()}


def test_the_study_gives_the_figures_that_it_gave_then(capsys):
    then = read("study/study.json")
    Path("study/study.json").unlink()
    assert main(STUDY) == 0
    assert "Run 1 of" not in capsys.readouterr().err
    assert_same_figures(read("study/study.json"), then)


@pytest.mark.ci
def test_the_study_gains_a_seed(bubblewrap):
    then = read("study/study.json")
    with using_devices(1):
        assert main([*STUDY, "--seeds=0,1,2"]) == 0
    now = read("study/study.json")
    assert now["notes"] == then["notes"]  # None says that the old runs and the new do not compare.
    for name, arm in now["arms"].items():
        assert list(arm["seeds"]) == ["0", "1", "2"]
        assert_same_figures(arm["seeds"], then["arms"][name]["seeds"])


def test_what_was_killed_is_reported_on():
    assert main(["report", "killed_run", "killed_eval", "--out=figures.csv"]) == 0
    assert all(name in Path("figures.csv").read_text() for name in ("killed_run, step 0", "killed_eval"))


@pytest.mark.ci
def test_the_killed_run_takes_the_lost_step_again(bubblewrap):
    run = Path("killed_run")
    *saved, lost = metrics(run)
    with using_devices(1):
        hs_jax.train(hs_jax.load_config("study.py", {"train.steps": 4, "eval.limit": 2}), run)
    *kept, again, last = metrics(run)
    assert kept == saved and last["step"] == 4 and len(list(hs_jax.read_episodes(run))) == 16
    assert again["reward_mean"] == lost["reward_mean"]
    assert again["gradient_norm"] == pytest.approx(lost["gradient_norm"], rel=1e-4)


@pytest.mark.ci
def test_the_killed_evaluation_ends_as_the_unbroken_one_did(bubblewrap):
    begun = Path("killed_eval/episodes/episodes.jsonl").read_text()
    summary = hs_jax.evaluate(hs_jax.load_config("study.py"), "killed_eval")
    assert Path("killed_eval/episodes/episodes.jsonl").read_text().startswith(begun)
    assert_same_figures(summary, read("study/untrained/seed_0/eval/summary.json"))


def test_a_damaged_line_of_metrics_does_not_cost_the_study_its_figures():
    then = read("study/study.json")
    Path("study/study.json").unlink()
    with Path("study/trained/seed_0/train/metrics.jsonl").open("ab") as log:
        log.write(b"\0\0\n")
    assert main(STUDY) == 0
    assert_same_figures(read("study/study.json")["arms"], then["arms"])
