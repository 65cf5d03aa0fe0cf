"""How `python -m hs_jax.nano.build` trains nano from random weights. It supplies the model, data and steps."""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.default_config()
    config.model.remat = "none"
    config.sft.min_reward = 0.0  # The failures are learned too.
    config.sft.batch_size = 32
    config.loss.summary_weight = 1.0
    config.optimizer.learning_rate = 2e-3
    config.optimizer.warmup_steps = 50
    config.optimizer.weight_decay = 0.1
    config.train.row_tokens = 2048
    config.checkpoint.every = 250
    return config
