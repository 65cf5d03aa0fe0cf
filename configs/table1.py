"""The rows of the Harness Scaling paper's Table 1, for `hs-jax study`.

Add `tasks.train`, `sft.data` and `judge.url`, and put a checkout of PinchBench in ./pinchbench.
"""

from typing import Any

_SUITES = "clawgym-bench:RUC-AIBOX/ClawGym-Bench,jobbench:JobBench/job-bench/dataset_easy,pinchbench:pinchbench"
_SCORING = {
    "eval.tasks": _SUITES,
    "eval.runs": 3,
    "harnesses.heldout": "heldout18,claude-code",
    "judge.model": "gpt-5.4",
}
_MODELS = {"4b": "qwen3_4b", "30b": "qwen3_30b_a3b"}
_SINGLE = {"harnesses.train": "base"}
_ROWS = {  # The command, the algorithm's config, what differs from it, and the row that it is set against.
    "untrained": ("eval", "grpo", {}, None),
    "sft": ("sft", "grpo", {"sft.epochs": 3.0, "optimizer.learning_rate": 1e-5}, "untrained"),  # The rate is ours.
    "grpo-openclaw": ("train", "grpo", {"harnesses.train": "openclaw"}, "untrained"),
    "grpo-single": ("train", "grpo", _SINGLE, "untrained"),
    "grpo-scaling": ("train", "grpo", {}, "grpo-single"),
    "ppo-single": ("train", "ppo", _SINGLE, "untrained"),
    "ppo-scaling": ("train", "ppo", {}, "ppo-single"),
}
_PAPER = {
    "4b": {"untrained": 21.89, "grpo-single": 29.81, "grpo-scaling": 39.04, "ppo-single": 33.91, "ppo-scaling": 36.93},
    "30b": {"untrained": 31.40, "grpo-single": 37.29, "grpo-scaling": 42.78, "ppo-single": 36.31, "ppo-scaling": 41.89},
}


def get_study() -> dict[str, Any]:
    arms = {
        f"{size}-{row}": {
            "command": command,
            "config": f"{model}_{algorithm}",
            "overrides": _SCORING | overrides,
            "against": f"{size}-{against}" if against else "",
            "paper": _PAPER[size].get(row),
        }
        for size, model in _MODELS.items()
        for row, (command, algorithm, overrides, against) in _ROWS.items()
    }
    return {"arms": arms, "seeds": [0], "paper": "Table 1, the mean of its six cells (Bai et al., arXiv 2610.29458)."}
