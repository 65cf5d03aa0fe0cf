"""HarnessBandit's second static baseline: each task of a batch draws OpenClaw or Codex. Add `tasks.train`."""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.load_config("mix_six_clis")
    config.harnesses.train = "openclaw,codex"
    return config
