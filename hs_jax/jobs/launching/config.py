"""The settings that `hs-jax train` or `sft` will have, before a launcher adds the addresses of what it starts."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from hs_jax.core.config import flatten, settings_of
from hs_jax.core.settings import Settings
from hs_jax.jobs.setup.resume import is_complete, training_config
from hs_jax.workdir.reader import StoredRun


@contextlib.contextmanager
def launch_settings(
    command: str, name: str | None, overrides: Mapping[str, str], workdir: str
) -> Iterator[tuple[Settings, str]]:
    """With the workdir, as `training_config` gives them. Inside, their relative paths hold."""
    run = None if is_complete(command, name, overrides) else StoredRun.at(workdir)
    outdated = _outdated(flatten(run.read_record().config), overrides) if run else {}
    with training_config(command, name, {**outdated, **overrides}, workdir) as (config, found):
        yield settings_of(config), found


def _outdated(stored: Mapping[str, Any], overrides: Mapping[str, str]) -> dict[str, str]:
    """The servers and the Ray cluster of the last launch ended with it."""
    if overrides.get("sglang.servers"):
        return {"rollout.ray": ""}
    has_share = str(overrides.get("sglang.chips", stored.get("sglang.chips", 0))) != "0"
    return dict.fromkeys(("sglang.servers", "sglang.exports", "rollout.ray"), "") if has_share else {}
