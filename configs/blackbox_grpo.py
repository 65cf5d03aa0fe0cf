"""The Harness Scaling paper's black-box baseline: GRPO through OpenClaw alone. Add `tasks.train`."""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.default_config()
    config.model.path = "Qwen/Qwen3-4B-Instruct-2507"
    config.harnesses.train = "openclaw"
    config.engine.cache_gb = 16.0
    return config
