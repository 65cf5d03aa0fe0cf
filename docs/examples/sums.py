"""Questions and answers, with a calculator. make_sums.py writes the data."""

from ml_collections import ConfigDict

import hs_jax


def calculate(expression: str) -> str:
    """Add whole numbers."""
    return str(sum(int(term) for term in expression.split("+")))  # Never eval: this runs on the host.


def reward(completion: str, answer: str) -> dict[str, float]:
    return {"correct": completion.strip() == answer, "is_a_number": completion.strip().isdigit()}


def get_config() -> ConfigDict:
    config = hs_jax.load_config("quickstart")
    config.tasks.train, config.eval.tasks = "sums/train.parquet", "sums/test.parquet"
    config.tasks.grader = f"{__file__}:reward"
    config.tools.extra = f"{__file__}:calculate"
    config.harnesses.train, config.harnesses.heldout = "S0T0O0C0W0,S1T0O0C1W0", "S2T0O0C2W0"
    config.train.steps = 10
    return config
