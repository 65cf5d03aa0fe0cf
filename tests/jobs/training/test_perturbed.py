"""Training under a perturbed harness."""

import numpy as np
import pytest

import hs_jax
from hs_jax.core.design.perturbations import PERTURBATIONS, perturbed
from tests.support.runs import metrics, trained_weights, weights_in

HARNESS = perturbed("S0T0O0C0W0", PERTURBATIONS)


@pytest.mark.ci
def test_two_steps_train_on_the_prompts_that_were_sampled(train, tiny_model, tmp_path):
    workdir = train(tmp_path / "run", {"harnesses.train": HARNESS})
    rows = metrics(workdir)
    assert [(list(row["harnesses"]), row["episodes_failed"]) for row in rows] == [([HARNESS], 0)] * 2
    assert all(row["logprob_gap_tokens"] and row["logprob_gap_max"] < 1e-4 for row in rows)
    assert not np.array_equal(trained_weights(workdir), weights_in(tiny_model))

    shown = {(one.task, *(tool.name for tool in one.calls[0].tools)) for one in hs_jax.read_episodes(workdir)}
    assert len(shown) == len({task for task, *_ in shown}), "a task's rollouts meet the same names"
    assert not any("execute_bash" in names for names in shown)
    assert HARNESS in (workdir / "report.html").read_text()
