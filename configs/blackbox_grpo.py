"""The Harness Scaling paper's black-box baseline: GRPO through OpenClaw alone. Add `tasks.train`."""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.load_config("qwen3_4b_grpo")
    config.harnesses.train = "openclaw"
    return config
