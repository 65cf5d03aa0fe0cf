"""The Harness Scaling paper's ablations in miniature, for `hs-jax study`: seven arms x three seeds on a CPU."""

from typing import Any

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.load_config("quickstart")
    # The quickstart ends at nano's ceiling, where no arm could differ. This has half its batch and half its rate.
    config.train.tasks_per_step = 4
    config.optimizer.learning_rate = 1e-4
    config.train.steps = 36
    config.bandit.warmup_steps = 18  # Each arm once.
    config.eval.tasks = "builtin:test:copy:lookup:edit:recover:size=36"  # The families that nano knows.
    return config


def get_study() -> dict[str, Any]:
    def ablation(overrides: dict[str, Any], paper: float | None = None) -> dict[str, Any]:
        return {"overrides": overrides, "against": "train18-k2", "paper": paper}

    return {
        "seeds": [0, 1, 2],
        "paper": "Qwen3-4B on ClawGym-Bench under held-out harnesses, one seed (Bai et al., arXiv 2610.29458).",
        "arms": {
            "untrained": ablation({}, 18.08) | {"command": "eval"},
            "single": ablation({"harnesses.train": "base"}, 37.33),
            "random18": ablation({"harnesses.train": "random18@{seed}"}, 47.90),
            "train18-k1": ablation({"schedule.repeats": 1}, 48.21),
            "train18-k2": {"paper": 52.78},
            "all243": ablation({"harnesses.train": "all243"}),
            "bandit": ablation({"schedule.kind": "bandit"}),
        },
    }
