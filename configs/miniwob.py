"""SmolLM2-135M-Instruct learns MiniWoB++'s click-tab from the accessibility tree, on a CPU. See docs/browser.md."""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.default_config()
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.tasks.train = "miniwob:click-tab"
    config.eval.tasks = "miniwob:click-tab:test:size=60"
    config.harnesses.train = config.harnesses.heldout = "v1n2a2k2"  # What is held out here is the pages' seeds.
    config.rollout.max_turns = 1
    config.rollout.max_new_tokens = 16
    config.rollout.max_prompt_tokens = 448
    config.rollout.max_response_tokens = 64
    config.rollout.concurrency = 16
    config.train.steps = 24
    config.train.tasks_per_step = 6
    config.train.row_tokens = 1024
    config.sft.batch_size = 8
    config.sft.min_reward = 0.0
    config.optimizer.learning_rate = 3e-5
    config.checkpoint.keep = 1
    return config
