"""HarnessBandit over the paper's six agent CLIs: Dr.GRPO, 8 x 8, 150 steps. Add `tasks.train`.

The model is the paper's, Qwen3.5-2B. The optimiser is that of Harness Scaling.
"""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.load_config("qwen3_4b_grpo")
    config.model.path = "Qwen/Qwen3.5-2B"
    config.model.thinking = False  # The model's own default. We do not know the paper's choice.
    config.sglang.tensor = 2  # It has two KV heads.
    config.engine.tensor = 2
    config.harnesses.train = "gemini-cli,opencode,qwen-code,pi,openclaw,codex"
    config.schedule.kind = "bandit"
    config.loss.algorithm = "dr_grpo"
    config.train.steps = 150
    config.train.tasks_per_step = 8
    config.rollout.max_response_tokens = 65_536 - config.rollout.max_prompt_tokens  # The larger agents need it.
    return config
