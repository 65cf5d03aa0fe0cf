"""Harness Scaling with PPO on Qwen3-4B: 128 x 1. Add `tasks.train`."""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.load_config("qwen3_4b_grpo")
    config.loss.algorithm = "ppo"
    config.train.tasks_per_step = 128
    config.rollout.group_size = 1
    return config
