"""The edge of configuration: a locked `ConfigDict` comes in, validated `Settings` go out."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
from ml_collections import ConfigDict

from hs_jax.errors import UserError, did_you_mean
from hs_jax.plugins import load_plugin
from hs_jax.settings import Settings
from hs_jax.textfiles import shipped_folder

_SETTINGS = pydantic.TypeAdapter(Settings)


def default_config() -> ConfigDict:
    """Every key at its default. The dict is locked, so a mistyped key is an error."""
    return ConfigDict(dataclasses.asdict(Settings())).lock()


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Reads a shipped config by name, or a file with `get_config()`, and applies `{"a.b": value}`."""
    get_config = load_plugin(f"{config_file(name)}:get_config")
    try:
        config = get_config()
    except Exception as error:
        raise UserError(f"Config {name}: get_config() failed: {error}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"Config {name}: get_config() must return hs_jax.default_config(), changed.")
    settings = _validate(flatten(config.to_dict()) | dict(overrides or {}))
    return ConfigDict(dataclasses.asdict(settings)).lock()


def settings_of(config: ConfigDict) -> Settings:
    return _validate(flatten(config.to_dict()))


def flatten(nested: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    """`{"a": {"b": 1}}` becomes `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}{separator}{inner}": leaf for inner, leaf in flatten(value, separator).items()}
        else:
            flat[key] = value
    return flat


def _validate(values: Mapping[str, Any]) -> Settings:
    known = flatten(dataclasses.asdict(Settings()))
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if key not in known:
            hint = did_you_mean(key, known) or " docs/configuration.md lists all keys."
            raise UserError(f"Unknown config key {key}.{hint}")
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return _SETTINGS.validate_python(nested)
    except pydantic.ValidationError as error:
        raise UserError("\n".join(map(_describe, error.errors()))) from error


def _describe(problem: Mapping[str, Any]) -> str:
    """A rule over a whole section names its own keys."""
    key, message = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
    whole_section = problem["type"] == "value_error" and "." not in key
    return f"{message}." if whole_section else f"{key}={problem['input']!r}: {message}."


def config_file(name: str) -> Path:
    if name.endswith(".py"):
        return Path(name)
    folder = shipped_folder("configs")
    shipped = sorted(path.stem for path in folder.glob("*.py"))
    if name not in shipped:
        raise UserError(
            f"--config: no config is named {name}.{did_you_mean(name, shipped)} "
            f"Choose from {', '.join(shipped)}, or name a .py file."
        )
    return folder / f"{name}.py"
