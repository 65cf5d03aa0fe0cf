"""`train --workdir=DIR` alone: the config comes from the workdir, which may be somebody else's."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from hs_jax.core.config import DEFAULTS, flatten, load_config
from hs_jax.core.effects import Effect
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import user_path
from hs_jax.core.settings import keys_with
from hs_jax.core.terminal import printable, say
from hs_jax.jobs.setup.policy import announce_code, as_flags, names_code
from hs_jax.workdir.reader import StoredRun

# Like the keys of access, these are never taken over: they say where episodes, weights and credentials are sent.
_DESTINATIONS = ("rollout.ray", "sglang.servers", "sglang.exports", "judge.url", "judge.key_variable")
_DATA_KEY = {"train": "tasks.train", "sft": "sft.data"}


def is_complete(command: str, name: str | None, overrides: Mapping[str, Any]) -> bool:
    return name is not None or {"model.path", _DATA_KEY[command]} <= overrides.keys()


@contextlib.contextmanager
def training_config(
    command: str, name: str | None, overrides: Mapping[str, Any], workdir: str
) -> Iterator[tuple[ConfigDict, str]]:
    """The config that a command line means, and its workdir. Inside, the config's relative paths hold.

    A command line with a config, or with a model and data, is complete and takes nothing from the workdir.
    """
    if (complete := is_complete(command, name, overrides)) or not (run := StoredRun.at(workdir)):
        if not (complete or "model.path" in overrides):
            raise UserError(
                f"{workdir} holds no run to resume, and model.path is not set. To start one, add --config=NAME, or "
                f"--config.model.path=... and --config.{_DATA_KEY[command]}=..."
            )
        yield load_config("base" if name is None else name, overrides), workdir
        return
    if (record := run.read_record()).command != command:
        raise UserError(printable(f"{run} belongs to `hs-jax {record.command}`. Choose another --workdir."))
    stored = {key: value for key, value in flatten(record.config).items() if key not in overrides}
    config = load_config("base", stored | dict(overrides))
    _refuse_access(workdir, stored)
    announce_code(workdir, stored)
    if not (directory := _directory_for(stored, overrides, record.directory)):
        yield config, workdir
        return
    say(f"Relative paths start at {directory}, where the run was started.")
    with _working_in(directory):
        yield config, str(run)


def _refuse_access(workdir: str, stored: Mapping[str, Any]) -> None:
    keys = [*keys_with(Effect.ACCESS), *_DESTINATIONS]
    if flags := as_flags({key: stored[key] for key in keys if stored.get(key, DEFAULTS[key]) != DEFAULTS[key]}):
        raise UserError(printable(f"{workdir} ran with access that is not taken over. To grant it again, add {flags}"))


def _directory_for(stored: Mapping[str, Any], overrides: Mapping[str, Any], directory: str) -> str:
    """Empty if the current one will do, or the run's is gone, as on another machine."""
    if not os.path.isdir(directory) or Path(directory).samefile(".") or not _relative_paths(stored, directory):  # noqa: PTH112
        return ""
    for key, path in _relative_paths(overrides, ".").items():
        raise UserError(printable(f"This run's relative paths start at {directory}. Make {path} in {key} absolute."))
    return directory


def _relative_paths(values: Mapping[str, Any], directory: str) -> dict[str, str]:
    """By key, a part of its value that exists in `directory`. A value may hold lists, plugins and options."""
    return {
        key: part
        for key, value in values.items()
        if names_code(key, value) or key in ("model.path", "sandbox.mounts", "sglang.exports")
        for part in map(str.strip, [str(value), *re.split(r"[,:@=+]", str(value))])
        if part and not user_path(part).is_absolute() and os.path.exists(Path(directory, part))  # noqa: PTH110
    }


@contextlib.contextmanager
def _working_in(directory: str) -> Iterator[None]:
    """Under `python -c`, imports search the current directory. They must not move to one that a workdir names."""
    searched = sys.path[:]
    sys.path[:] = [str(Path(entry).absolute()) for entry in searched]
    try:
        with contextlib.chdir(directory):
            yield
    finally:
        sys.path[:] = searched
