"""The quickstart with HarnessBandit, over six of train18 that hold every level twice."""

from ml_collections import ConfigDict

import hs_jax


def get_config() -> ConfigDict:
    config = hs_jax.load_config("quickstart")
    config.harnesses.train = "S0T0O0C0W0,S0T1O1C1W1,S1T1O1C2W2,S1T2O2C0W0,S2T0O2C1W2,S2T2O0C2W1"
    config.schedule.kind = "bandit"
    config.bandit.warmup_steps = 12  # The paper's 30 would be the whole run.
    return config
