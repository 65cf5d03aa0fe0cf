import subprocess

import numpy as np
import pytest

import hs_jax
from tests.support.models import SMOLLM2, our_logits
from tests.support.runs import HS_JAX, flags, metrics

GAPS = {"float32": {"logprob_gap_max": 1e-3}, "bfloat16": {"logprob_gap_mean": 0.05, "logprob_gap_max": 0.5}}


@pytest.mark.full
@pytest.mark.parametrize(("grader", "dtype"), [("", "float32"), ("reply_hash", "bfloat16")])
def test_smollm2_trains_on_real_tasks(smollm2, clawgym, bubblewrap, tmp_path, grader, dtype, optimised):
    config = {
        "model.path": SMOLLM2,
        "model.dtype": dtype,
        "tasks.train": clawgym / "clawgym_train",
        "tasks.grader": grader,
        "train.steps": 2,
        "train.tasks_per_step": 2,
        "rollout.group_size": 4,
        "rollout.max_turns": 3,
        "rollout.max_new_tokens": 64,
    }
    subprocess.run([*HS_JAX, "train", f"--workdir={tmp_path / 'run'}", *flags(config)], check=True)
    rows = metrics(tmp_path / "run")
    assert [(row["episodes"], row["episodes_failed"]) for row in rows] == [(8, 0), (8, 0)]
    for name, bound in GAPS[dtype].items():
        assert max(row[name] for row in rows) < bound
    if grader:
        assert all(row["gradient_norm"] > 0 and row["logprob_gap_tokens"] == row["tokens_sampled"] for row in rows)
        hs_jax.export(tmp_path / "run", tmp_path / "out")
        assert np.abs(our_logits(tmp_path / "out", range(128)) - our_logits(smollm2, range(128))).max() > 1e-2
