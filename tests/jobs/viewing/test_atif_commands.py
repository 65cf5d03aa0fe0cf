"""ATIF through `hs-jax episodes`, `hs-jax report` and `sft.data`."""

import csv
import shutil
from pathlib import Path

import pytest

from hs_jax.acting.chat.template import load_template
from hs_jax.cli.main import main
from hs_jax.core.settings import SftSettings
from hs_jax.core.trajectory.store import write_episodes
from hs_jax.jobs.training.examples import read_examples
from tests.support.atif import random_episode, save, step, trajectory, trial

STORED = Path(__file__).parents[2] / "release"
RUN = STORED / "stored_v3/branch"


@pytest.fixture
def job(tmp_path):
    steps = step("user", "<script>alert(1)</script>"), step("agent", "", {"content": "ok"}, calls="a")
    trial(tmp_path / "job/a__1", {"reward": 1}, document=trajectory(*steps), task_name="<img src=x>")
    trial(tmp_path / "job/b__1", {"reward": 0})
    trial(tmp_path / "job/c__1")
    save(tmp_path / "job/<b>.json", {})
    return tmp_path / "job"


def run(*words):
    return main(list(map(str, words)))


@pytest.mark.parametrize("as_tokens", [False, pytest.param(True, marks=pytest.mark.full)])
def test_sft_on_exported_episodes_has_the_same_rows_as_on_the_episodes(tmp_path, as_tokens):
    workdir = shutil.copytree(RUN, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "start"))
    write_episodes(workdir / "episodes/step_000002.jsonl", map(random_episode, range(24)))
    assert run("episodes", workdir, "--atif", workdir / "atif") == 0
    assert len(list(tmp_path.rglob("*_*_*.json"))) == len(list((workdir / "atif").iterdir())) == 28
    direct, through = (read_examples(SftSettings(data=str(at), min_reward=0)) for at in (workdir, workdir / "atif"))
    assert (through.items, through.tasks, through.left_out) == (direct.items, direct.tasks, direct.left_out)
    assert len(direct.items) > 12 and direct.left_out
    if as_tokens:  # Loading a tokenizer takes seconds.
        template = load_template(RUN / "model")
        assert all(through.tokenised(at, template) == direct.tokenised(at, template) for at in range(len(direct.items)))


def test_an_export_honours_the_filters_and_lists_as_the_run_does(tmp_path, capsys):
    def listed(*words):
        assert run("episodes", *words) == 0
        return [line.split()[1:] for line in capsys.readouterr().out.splitlines()]

    chosen = STORED / "stored_v1/run", "--eval", "--step=last"
    listed(*chosen, "--atif", tmp_path)
    assert listed(tmp_path) == listed(*chosen) != listed(*chosen[:2])
    assert run("episodes", tmp_path, "--show=2") == 0 and "[assistant]" in capsys.readouterr().out


def test_an_export_overwrites_nothing_and_says_why_it_writes_nothing(tmp_path, capsys):
    kept = save(tmp_path / "full/a.json", "Mine.")
    for words, complaint in [
        (["--atif", kept.parent], "new or empty"),
        (["--atif", kept], "new or empty"),
        (["--atif="], "new or empty"),
        (["--atif", kept / "below"], "Cannot write"),
        (["--atif", tmp_path / "new", "--task=none"], "No episode"),
        (["--atif", tmp_path / "new", "--config=base"], "not SFT's rows"),
    ]:
        assert run("episodes", RUN, *words) == 2 and complaint in capsys.readouterr().err
    assert list(tmp_path.rglob("*")) == [kept.parent, kept] and kept.read_text() == "Mine."


def test_sft_keeps_rewarded_trials_and_bare_trajectories_and_offers_them_its_tools(job, tmp_path):
    bare, tools = save(tmp_path / "bare.json", trajectory()), save(tmp_path / "tools.json", [{"name": "Bash"}])
    settings = SftSettings(data=f"{job},{bare}", tools=str(tools), min_reward=0.5)
    examples = read_examples(settings)
    assert (examples.sources, examples.left_out) == ([str(job / "a__1"), str(bare)], 2)
    assert [calls[0].tools[0].name for calls in examples.items] == ["Bash", "Bash"]
    assert read_examples(SftSettings(data=str(job), min_reward=-1)).left_out == 1
    save(bare, trajectory(step("user", "Other."), step("agent", "Done.")))
    assert read_examples(settings).fingerprints != examples.fingerprints


def test_the_report_on_a_job_leaves_out_the_unscored_and_keeps_text_as_text(job, tmp_path):
    assert run("report", job) == 0
    page = (job / "report.html").read_text()
    assert '<p class="score">50.0</p>' in page and "1 unrewarded" in page and "&lt;b&gt;.json" in page
    assert "<img src=x>" not in page and "<script>alert" not in page
    assert run("report", job, job / "b__1", job / "c__1", "--out", tmp_path / "all.csv") == 0
    rows = csv.DictReader((tmp_path / "all.csv").read_text(encoding="utf-8-sig").splitlines())
    assert {float(row["value"]) for row in rows if row["column"] == "Invalid calls" and row["value"]} == {0}
