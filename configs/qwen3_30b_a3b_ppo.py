"""Harness Scaling with PPO on Qwen3-30B-A3B: 128 x 1. Add `tasks.train`."""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.load_config("qwen3_30b_a3b_grpo")
    config.loss.algorithm = "ppo"
    config.train.tasks_per_step = 128
    config.rollout.group_size = 1
    config.ppo.value_clip = 1.0
    config.mesh.sequence = 2  # Makes room for the critic, also beside the embedded engine.
    return config
