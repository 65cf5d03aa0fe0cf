"""A workdir with a config of version 2 and episodes of version 3.

`branch` trained on a table for two steps, with refills and a changed learning rate. Its parent is gone.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import hs_jax
from hs_jax.cli.main import main
from tests.support.runs import metrics, using_devices


@pytest.fixture
def branch(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored_v2"), tmp_path / "copy"))
    return Path("branch")


def test_it_opens_whole(branch):
    assert [episode.set_aside for episode in hs_jax.read_episodes(branch)].count(True) == 2
    assert hs_jax.export(branch, "now") == 2 and main(["report", "branch"]) == 0
    np.testing.assert_equal(load_file("now/model.safetensors"), load_file("exported.safetensors"))


@pytest.mark.ci
def test_it_resumes_with_its_change_and_keeps_its_best(branch, capsys):
    before = metrics(branch)
    with using_devices(1):
        assert main(["train", "--workdir=branch", "--config.train.steps=3"]) == 0
    *kept, new = metrics(branch)
    assert [row["loss"] for row in kept] == [row["loss"] for row in before]
    said = capsys.readouterr()
    assert new["learning_rate"] == pytest.approx(1e-3) and "was edited" not in said.err
    assert (branch / "checkpoints/1").exists() != ("best checkpoint is step 3" in said.out)
