"""HarnessBandit's first static baseline: each task of a batch draws one of the six CLIs. Add `tasks.train`."""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.load_config("bandit_six_clis")
    config.schedule.kind = "uniform"
    return config
