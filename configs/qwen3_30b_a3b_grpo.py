"""Harness Scaling with GRPO on Qwen3-30B-A3B: 16 x 8, with 4K + 60K tokens. Add `tasks.train`."""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.load_config("qwen3_4b_grpo")
    config.model.path = "Qwen/Qwen3-30B-A3B-Instruct-2507"
    config.rollout.max_prompt_tokens = 4096
    config.rollout.max_response_tokens = 61_440
    return config
