"""GRPO for the bundled nano model under train18, on the four task families that it knows. Minutes on a CPU."""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.default_config()
    config.model.path = "nano"
    config.model.remat = "none"
    config.tasks.train = "builtin:train:copy:lookup:edit:recover"
    config.eval.tasks = "builtin:test"
    config.train.steps = 30
    config.train.tasks_per_step = 8
    config.train.row_tokens = 1024
    config.rollout.group_size = 8
    config.rollout.max_turns = 6
    config.rollout.max_new_tokens = 32
    config.optimizer.learning_rate = 2e-4
    config.engine.cache_gb = 0.05
    return config
