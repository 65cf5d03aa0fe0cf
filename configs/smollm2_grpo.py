"""GRPO after `smollm2_sft`, with the same harnesses, limits and evaluation.

That start leaves little to learn, and this may lower the score. For settings that raise it, see `smollm2_study`.
"""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.load_config("smollm2_sft")
    config.model.path = "runs/smollm2/sft"
    config.tasks.train = "builtin:train:copy:lookup:edit:recover:easy:seed=1"
    config.train.steps = 12
    config.train.tasks_per_step = 4
    config.rollout.group_size = 4
    config.schedule.repeats = 1
    config.optimizer.learning_rate = 2e-5
    config.optimizer.warmup_steps = 0
    config.checkpoint.every = 4
    return config
