"""Harness Scaling with GRPO on Qwen3-4B: 16 x 8, with 8K + 32K tokens. Add `tasks.train`."""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.default_config()
    config.model.path = "Qwen/Qwen3-4B-Instruct-2507"
    config.sglang.chips = 4
    config.sglang.tensor = 4
    config.engine.tensor = 4  # These two are for sglang.chips=0.
    config.engine.cache_gb = 32.0
    return config
