"""The Harness Scaling paper's SFT baseline: 3 epochs on 12,800 OpenClaw trajectories. Add them as `sft.data`."""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.load_config("blackbox_grpo")
    config.sft.epochs = 3.0
    config.optimizer.learning_rate = 1e-5  # Ours, as is the batch size.
    config.engine.tensor = 1  # Only an evaluation samples.
    config.engine.cache_gb = 16.0
    return config
