"""Three parts of file tasks to one of sums, each with its own grader. make_sums.py writes the sums."""

from pathlib import Path

from ml_collections import ConfigDict

import hs_jax

SUMS = Path(__file__).with_name("sums.py")
OPTIONS = f"@grader={SUMS}:reward@tools={SUMS}:calculate"


def get_config() -> ConfigDict:
    config = hs_jax.load_config("quickstart")
    config.tasks.train = f"builtin:train:copy@weight=3,sums/train.parquet@weight=1{OPTIONS}"
    config.eval.tasks = f"builtin:test:copy:size=8,sums/test.parquet{OPTIONS}"
    config.harnesses.heldout = "base"
    config.train.steps = 3
    return config
