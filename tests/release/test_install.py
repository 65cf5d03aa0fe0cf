"""Installs into an empty environment of the newest Python at hand, and trains outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.pythons import NEWEST_FIRST, find_python
from tests.support.runs import flags

pytestmark = pytest.mark.usefixtures("optimised")

ROOT = Path(__file__).parents[2]
SHORT = {"train.steps": 1, "train.tasks_per_step": 1, "eval.limit": 1, "harnesses.heldout": "base"}
SHORT |= {"rollout.group_size": 2, "engine.max_batch": 2}


def run(*command, cwd=None):
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def install_and_train(folder, *requirements):
    run(find_python(NEWEST_FIRST) or sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", "--quiet", "--no-compile", *requirements)
    hs_jax = folder / "venv/bin/hs-jax"
    run(hs_jax, "train", "--config=quickstart", "--workdir=run", *flags(SHORT), cwd=folder)
    row = json.loads((folder / "run/metrics.jsonl").read_text())
    assert row["logprob_gap_tokens"] > 0 and row["logprob_gap_max"] < 1e-3 and (folder / "run/report.html").exists()
    return hs_jax


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.mark.ci
def test_the_wheel_holds_every_file(wheel):
    files = [path for name in ("hs_jax", "configs", "sandboxes") for path in (ROOT / name).rglob("*") if path.is_file()]
    wanted = {"hs_jax/" + str(path.relative_to(ROOT)).removeprefix("hs_jax/") for path in files}
    assert {name for name in wanted if "__pycache__" not in name} - set(zipfile.ZipFile(wheel).namelist()) == set()


@pytest.mark.ci
def test_the_wheel_trains_and_reads_a_checkpoint_of_the_first_release(wheel, tmp_path, bubblewrap):
    hs_jax = install_and_train(tmp_path, "--constraint", ROOT / "requirements.lock", wheel)
    stored = shutil.copytree(Path(__file__).parent / "stored_v1/run", tmp_path / "stored")
    assert "Wrote step 2" in run(hs_jax, "export", stored, "model", cwd=tmp_path)


@pytest.mark.full
def test_a_git_url_installs_with_the_newest_dependencies(tmp_path, bubblewrap):
    hs_jax = install_and_train(tmp_path, f"git+{ROOT.as_uri()}")
    assert "claude-code" in run(hs_jax, "harness", "show", "claude-code", cwd=tmp_path)
