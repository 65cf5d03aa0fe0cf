"""Harness Scaling on SmolLM2-135M-Instruct, for `hs-jax study` on a CPU. docs/experiments.md has the design."""

from typing import Any

from ml_collections import ConfigDict

import hs_jax

FAMILIES = "copy:recover"  # With the teacher's other two, 64 groups are too few: one family gains what another loses.


def get_config() -> ConfigDict:
    config = hs_jax.default_config()
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.harnesses.wording = "terse"
    config.tools.builtin = "execute_bash,file_editor"
    # With a weight, every batch holds both families. Four tasks drawn freely often would not.
    config.tasks.train = "builtin:train:copy@weight=1,builtin:train:recover"
    config.eval.tasks = f"builtin:test:{FAMILIES}:size=24"
    config.rollout.max_turns = 3
    config.rollout.max_new_tokens = 80
    config.rollout.max_prompt_tokens = 1024
    config.rollout.max_response_tokens = 768
    config.train.row_tokens = 2048
    config.train.steps = 16
    config.train.tasks_per_step = 4
    config.optimizer.learning_rate = 2e-5  # On all four families, 1e-4 did worse than 3e-5.
    config.optimizer.warmup_steps = 3
    config.optimizer.decay_steps = 24
    config.bandit.warmup_steps = 6
    config.checkpoint.every = 8
    config.checkpoint.keep = 1
    return config


def get_study() -> dict[str, Any]:
    return {
        "paper": "Qwen3-4B on ClawGym-Bench under held-out harnesses, one seed (Bai et al., arXiv 2610.29458).",
        "start": {
            "teacher": "hs_jax.nano.teacher:Teacher",
            # One at a time, so that they are stored in the same order on every machine.
            "demonstrations": {"eval.limit": 48, "rollout.concurrency": 1},
            "overrides": {
                "tasks.train": f"builtin:train:{FAMILIES}",
                "harnesses.train": "cover3",  # Every level once, so that each tool's name has been seen.
                "sft.batch_size": 12,
                "train.steps": 8,
                "optimizer.learning_rate": 3e-4,
                "optimizer.warmup_steps": 2,
                "optimizer.decay_steps": 8,  # At a constant rate, the score swings by 40 points within two steps.
            },
        },
        "evaluations": {
            "base": {"harnesses.heldout": "base", "eval.tasks": f"builtin:test:{FAMILIES}:size=96"},
            "train18": {"harnesses.heldout": "train18", "eval.tasks": f"builtin:test:{FAMILIES}:size=12"},
        },
        "arms": {
            "no-rl": {"command": "eval", "paper": 18.08},
            "single": {
                "overrides": {"harnesses.train": "base"},
                "evaluations": ["base"],
                "against": "no-rl",
                "paper": 37.33,
            },
            "train18": {"evaluations": ["train18"], "against": "no-rl,single", "paper": 52.78},
            "bandit": {
                "overrides": {"schedule.kind": "bandit"},
                "evaluations": ["train18"],
                "against": "no-rl,train18",
            },
        },
    }
