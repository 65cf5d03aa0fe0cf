"""Whole runs on this host's TPU or GPUs, with the fused kernels."""

import jax
import pytest

from tests.support.models import write_model, write_moe, write_qwen3_5
from tests.support.runs import metrics, trained_weights

pytestmark = pytest.mark.accelerator


@pytest.mark.parametrize(("dtype", "gap"), [("float32", 1e-3), ("bfloat16", 0.05)])
@pytest.mark.parametrize(
    ("write", "changes"),
    [
        (write_model, {}),
        (write_moe, {"loss.algorithm": "ppo", "optimizer.offload": True, "lora.rank": 8}),
        (write_qwen3_5, {}),
    ],
)
def test_a_run_trains_and_resumes_with_the_fused_kernels(train, tmp_path, capsys, write, changes, dtype, gap):
    shape = {"hidden_size": 256, "head_dim": 128, "initializer_range": 0.02}
    shape |= {"moe_intermediate_size": 128} if write is write_moe else {}
    changes = changes | {"model.path": str(write(tmp_path / "model", **shape)), "model.dtype": dtype}
    changes |= {"harnesses.wording": "", "train.row_tokens": 0}  # Long prompts, in a user's rows.
    for steps in (1, 2):
        workdir = train(tmp_path / "run", changes | {"train.steps": steps}, devices=jax.device_count())
    assert "portable one is used" not in capsys.readouterr().err
    assert all(row["gradient_norm"] > 0 and row["logprob_gap_mean"] < gap for row in metrics(workdir))


def test_a_deterministic_run_resumes_bit_for_bit(train, tmp_path):
    changes = {"engine.deterministic": True, "harnesses.train": "base", "rollout.max_turns": 1}
    for name, steps in [("whole", 3), ("broken", 1), ("broken", 3)]:
        workdir = train(tmp_path / name, changes | {"train.steps": steps}, devices=jax.device_count())
    assert all(row["gradient_norm"] > 0 for row in metrics(workdir))
    assert trained_weights(workdir).tobytes() == trained_weights(tmp_path / "whole").tobytes()
