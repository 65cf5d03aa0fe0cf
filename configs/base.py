"""The paper's GRPO settings, without a model or tasks. Copy this file to start a config of your own."""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    return hs_jax.default_config()
