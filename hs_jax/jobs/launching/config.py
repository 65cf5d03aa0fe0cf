"""The settings that `hs-jax train` or `sft` will have, before a launcher adds the addresses of what it starts."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from hs_jax.core.config import flatten, load_config, settings_of
from hs_jax.core.settings import Settings
from hs_jax.workdir.reader import StoredRun


@contextlib.contextmanager
def launch_settings(
    command: str, name: str | None, overrides: Mapping[str, str], workdir: str
) -> Iterator[tuple[Settings, str]]:
    """With the workdir. Without a config's `name`, they are those of the run there, if it holds one."""
    stored = flatten(run.read_record().config) if name is None and (run := StoredRun.at(workdir)) else {}
    yield settings_of(load_config(name or "base", {**stored, **_outdated(stored, overrides), **overrides})), workdir


def _outdated(stored: Mapping[str, Any], overrides: Mapping[str, str]) -> dict[str, str]:
    """The servers and the Ray cluster of the last launch ended with it."""
    if stored and overrides.get("sglang.servers"):
        return {"rollout.ray": ""}
    has_share = str(overrides.get("sglang.chips", stored.get("sglang.chips", 0))) != "0"
    return dict.fromkeys(("sglang.servers", "sglang.exports", "rollout.ray"), "") if stored and has_share else {}
