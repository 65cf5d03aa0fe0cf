"""Workdirs of two steps, as the first release left them.

`run` is PPO with the bandit, evaluated before and after. `lora_run` is GRPO with adapters and a stale batch.
`sft_run` is supervised, on the episodes of `run`.
"""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import hs_jax
from hs_jax.cli.main import main
from tests.support.runs import metrics, using_devices

STORED = Path(__file__).with_name("stored_v1")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))  # Its config names the model by a relative path.
    return Path("run")


def test_its_episodes_open_whole(run):
    episodes = list(hs_jax.read_episodes(run))
    for row in metrics(run):
        own = [episode for episode in episodes if episode.step == row["step"]]
        assert np.mean([episode.reward for episode in own]) == pytest.approx(row["reward_mean"])
        assert sum(len(call.tokens.logprobs) for episode in own for call in episode.calls) == row["tokens_sampled"]
    assert len(episodes) == 8 and all(episode.messages[0].role == "system" for episode in episodes)


def test_it_exports_the_weights_that_it_exported_then(run):
    assert hs_jax.export(run, "now") == 2
    np.testing.assert_equal(load_file("now/model.safetensors"), load_file("exported.safetensors"))


@pytest.mark.parametrize("kind", ["lora", "sft"])
def test_the_others_export_what_they_had_learned(run, kind):
    assert hs_jax.export(f"{kind}_run", "now") == 2
    base, then, now = map(
        load_file, ["model/model.safetensors", f"{kind}_exported.safetensors", "now/model.safetensors"]
    )
    assert now.keys() == then.keys()
    learned, lost = (max(np.abs(other[name] - then[name]).max() for name in then) for other in (base, now))
    assert lost < 1e-3 * learned  # Merging adapters rounds differently on each processor.


def test_it_is_reported_on(run):
    assert main(["report", "lora_run", "sft_run", "--out=others.html"]) == 0
    assert main(["report", str(run)]) == main(["report", str(run), "--out=figures.csv"]) == 0
    assert "S1T1O1C1W1" in (run / "report.html").read_text()
    with Path("figures.csv").open(encoding="utf-8-sig") as file:
        assert any("S2T2O2C2W2" in row for row in csv.reader(file))


@pytest.mark.ci
def test_it_resumes(run, bubblewrap, capsys):
    before = metrics(run)
    with using_devices(1):
        hs_jax.train(hs_jax.load_config("config.py", {"train.steps": 3}), run)
    *kept, new = metrics(run)
    assert kept == before and "Resuming after step 2." in capsys.readouterr().err
    assert new["gradient_norm"] > 0 and new["critic_gradient_norm"] > 0 and new["logprob_gap_max"] < 1e-3
    assert len(set(new["arm_probabilities"].values())) == 2  # The bandit remembers its two steps of warm-up.
    assert new["learning_rate"] > before[-1]["learning_rate"]  # And the optimiser its place in its own.


@pytest.mark.ci
@pytest.mark.parametrize(("kind", "command"), [("lora", hs_jax.train), ("sft", hs_jax.sft)])
def test_the_others_resume(run, kind, command, bubblewrap, capsys):
    workdir = Path(f"{kind}_run")
    before = metrics(workdir)
    with using_devices(1):
        command(hs_jax.load_config(f"{kind}_config.py", {"train.steps": 3}), workdir)
    *kept, new = metrics(workdir)
    assert kept == before and "Resuming after step 2." in capsys.readouterr().err
    assert new["gradient_norm"] > 0 and new["learning_rate"] > before[-1]["learning_rate"]
