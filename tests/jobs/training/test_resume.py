import os
import signal
import subprocess

import numpy as np
import pytest

import hs_jax
from tests.support.processes import wait_until
from tests.support.runs import HS_JAX, flags, metrics, short_run, trained_weights, weights_in


def history(workdir):
    return [(e.step, e.task, e.harness, e.rollout, e.calls) for e in hs_jax.read_episodes(workdir)]


@pytest.mark.ci
def test_a_killed_run_ends_bit_for_bit_as_an_unbroken_one(tiny_model, suite, tmp_path):
    """With 4 tasks, 2 a step and K = 2, step 1 is inside a pair and step 4 ends an epoch."""
    config = flags(
        short_run(tiny_model, suite, {"train.steps": 7, "engine.deterministic": True, "harnesses.wording": "terse"})
    )
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled")}

    def start(workdir):
        return subprocess.Popen([*HS_JAX, "train", f"--workdir={workdir}", *config], env=environment)

    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert start(whole).wait() == 0
    for sign in ("checkpoints/1", "episodes/step_000003.jsonl", "checkpoints/4"):
        with start(broken) as run:
            try:
                wait_until(lambda sign=sign, run=run: (broken / sign).exists() or run.poll() is not None, seconds=600)
            finally:
                run.kill()
        assert run.returncode == -signal.SIGKILL
    assert start(broken).wait() == 0

    assert [row["step"] for row in metrics(broken)] == list(range(1, 8))
    assert all(row["gradient_norm"] > 0 for row in metrics(broken))
    assert history(broken) == history(whole)
    assert len({entry[:4] for entry in history(broken)}) == 7 * 2 * 2
    weights = trained_weights(broken)
    assert weights.tobytes() == trained_weights(whole).tobytes()
    assert np.abs(weights - weights_in(tiny_model)).max() > 1e-3
