"""A space with a fourth level of O and a sixth component, and a config that trains in it. See docs/harnesses.md."""

import dataclasses
import json
from random import Random

from ml_collections import ConfigDict

import hs_jax


def as_json(blueprint: hs_jax.Blueprint) -> hs_jax.Blueprint:
    def observe(tool: str, result: hs_jax.ToolResult, random: Random) -> str:
        return json.dumps({"tool": tool, "exit": result.exit_code, "output": result.text}, ensure_ascii=False)

    return dataclasses.replace(blueprint, observe=observe)


def with_memory(blueprint: hs_jax.Blueprint) -> hs_jax.Blueprint:
    return dataclasses.replace(blueprint, system=(*blueprint.system, "Keep notes in /tmp/notes.txt."))


SPACE = {
    "O": {"output as JSON": as_json},  # O3
    "M": {"notes in a file": with_memory},  # M1
}


def get_config() -> ConfigDict:
    config = hs_jax.load_config("quickstart")
    config.harnesses.space = f"{__file__}:SPACE"
    # From `hs-jax design --budget=24`.
    config.harnesses.train = (
        "S0T0O0C0W0,S0T0O1C2W0M1,S0T0O3C2W1,S0T1O1C1W2,S0T1O2C0W0M1,S0T2O0C1W1,S0T2O2C2W1M1,S0T2O3C0W2M1,"
        "S1T0O0C1W0M1,S1T0O2C1W1,S1T1O0C2W2M1,S1T1O2C2W2,S1T1O3C1W1M1,S1T2O1C0W1,S1T2O1C0W2M1,S1T2O3C2W0,"
        "S2T0O1C2W1M1,S2T0O2C0W2,S2T0O3C1W2M1,S2T1O0C0W1M1,S2T1O1C1W0,S2T1O3C0W0,S2T2O0C2W2,S2T2O2C1W0M1"
    )
    config.harnesses.heldout = (
        "S0T0O1C1W1M1,S0T0O3C0W0,S0T0O3C0W2M1,S0T1O0C1W0,S0T1O1C2W2,S0T1O2C1W0M1,S0T2O0C2W1,S0T2O2C2W2M1,"
        "S1T0O0C2W2M1,S1T0O1C0W0,S1T0O2C1W2,S1T1O2C0W1,S1T1O3C2W0M1,S1T2O0C0W1M1,S1T2O1C1W2M1,S1T2O3C1W1,"
        "S2T0O0C1W0M1,S2T0O2C2W1,S2T1O0C0W2,S2T1O1C0W1M1,S2T1O3C2W1M1,S2T2O1C2W0,S2T2O2C0W0M1,S2T2O3C1W2"
    )
    return config
