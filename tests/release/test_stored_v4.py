"""Episodes of version 5. `run` trained an Idefics3 from screenshots for one step. `clicks` has actions."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import hs_jax
from hs_jax.cli.main import main
from tests.support.runs import metrics, using_devices


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored_v4"), tmp_path / "copy"))


def test_they_open_whole():
    (span,) = next(hs_jax.read_episodes("run")).calls[0].tokens.images
    first, _ = next(hs_jax.read_episodes("clicks")).screens
    assert span.image.read() == first.image.read() == Path("run/images", span.image.name).read_bytes()
    assert (first.action, len(first.point), first.image.width) == ("click", 2, 320)
    assert hs_jax.export("run", "now") == 1 and main(["report", "clicks"]) == 0
    np.testing.assert_equal(load_file("now/model.safetensors"), load_file("exported.safetensors"))


@pytest.mark.ci
def test_the_run_resumes(chromium):
    before = metrics(Path("run"))
    with using_devices(1):
        assert main(["train", "--workdir=run", "--config.train.steps=2"]) == 0
    *kept, new = metrics(Path("run"))
    assert kept == before and new["gradient_norm"] > 0 and new["logprob_gap_max"] < 1e-3 and new["images_encoded"]
