"""A workdir with episodes of version 4. `branch` trained a Qwen3.5 with experts for one step. Its parent is gone."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import hs_jax
from hs_jax.cli.main import main
from hs_jax.core.trajectory.routes import unpack_routes
from tests.support.runs import metrics, using_devices


@pytest.fixture
def branch(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored_v3"), tmp_path / "copy"))
    return Path("branch")


def test_it_opens_whole(branch):
    stored = [episode.calls[0].tokens for episode in hs_jax.read_episodes(branch)]
    assert len(stored) == 4
    for tokens in stored:
        routes = unpack_routes(tokens.routes)
        assert routes.shape == (len(tokens.context) + len(tokens.sampled) - 1, 2, 2) and set(routes.flat) == {
            0,
            1,
            2,
            3,
        }
    assert hs_jax.export(branch, "now") == 1 and main(["report", "branch"]) == 0
    np.testing.assert_equal(load_file("now/model.safetensors"), load_file("exported.safetensors"))


@pytest.mark.ci
def test_it_resumes_and_one_from_before_route_replay_says_that_it_now_has_it(branch, capsys):
    record, before = json.loads((branch / "config.json").read_text()), metrics(branch)
    del record["config"]["train"]["replay_routes"]
    (branch / "config.json").write_text(json.dumps(record))
    with using_devices(1):
        assert main(["train", "--workdir=branch", "--config.train.steps=2"]) == 0
    *kept, new = metrics(branch)
    assert (
        kept == before and new["gradient_norm"] > 0 and new["logprob_gap_max"] < 1e-3 and new["route_mismatch"] < 0.01
    )
    assert "began without route replay" in capsys.readouterr().err
