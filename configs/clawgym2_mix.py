"""Mix-harness GRPO at ClawGym II's sizes: 32 x 8, with a 64K context. Add `tasks.train`.

The model and the two agents are our choice.
"""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.load_config("blackbox_grpo")
    config.harnesses.train = "openclaw,claude-code"
    config.schedule.kind = "even"
    config.schedule.repeats = 1
    config.train.tasks_per_step = 32
    config.rollout.max_response_tokens = 65_536 - config.rollout.max_prompt_tokens
    return config
