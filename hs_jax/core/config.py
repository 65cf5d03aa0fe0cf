"""The edge of configuration: a locked `ConfigDict` comes in, validated `Settings` go out."""

import dataclasses
import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
from ml_collections import ConfigDict

from hs_jax.core.errors import UserError, did_you_mean
from hs_jax.core.files.text import shipped_folder
from hs_jax.core.plugins import describe_failure, forget_edited_files, load_plugin, users_statement
from hs_jax.core.settings import Settings

_SETTINGS = pydantic.TypeAdapter(Settings)
# How ml_collections starts its refusal to set a key, or to get one. The rest can be the whole config.
_REFUSED_NAME = re.compile(r"""'Key "(\w+)" does not exist|["']\\?'(\w+)\\?'""")


def default_config() -> ConfigDict:
    """Every key at its default. The dict is locked, so a mistyped key is an error."""
    return ConfigDict(dataclasses.asdict(Settings())).lock()


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Reads a shipped config by name, or a file with `get_config()`, and applies `{"a.b": value}`."""
    forget_edited_files()
    get_config = load_plugin(f"{config_file(name)}:get_config")
    try:
        config = get_config()
    except Exception as error:
        failure = _mistyped_key(error) or f"Config {name}: get_config() failed: {describe_failure(error)}"
        raise UserError(failure) from error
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


def values_of(settings: Settings) -> dict[str, Any]:
    return flatten(dataclasses.asdict(settings))


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    return _validate(values_of(settings) | dict(changes))


DEFAULTS = values_of(Settings())


def _unknown(key: str) -> str:
    """Suggests the key after a slip of the fingers, or else the same name in the sections that have it."""
    typed = key.lower().replace("-", "_")
    name = typed.rpartition(".")[2]
    meant = (
        difflib.get_close_matches(typed, DEFAULTS, n=1, cutoff=0.87)
        or [known for known in DEFAULTS if known.rpartition(".")[2] == name]
        or difflib.get_close_matches(typed, DEFAULTS, n=1)
    )
    hint = f"Did you mean {' or '.join(meant)}?" if meant else "docs/configuration.md lists all keys."
    return f"Unknown config key {key}. {hint}"


def _mistyped_key(error: Exception) -> str:
    """Empty unless the locked dict refused a key. It knows only the last name, and the statement has the rest."""
    statement, refused = users_statement(error), _REFUSED_NAME.match(str(error))
    if not (statement and refused and isinstance(error, AttributeError | KeyError)):
        return ""
    name = refused[1] or refused[2]
    written = re.search(rf"(?<=\.)(\w+\.)*{name}\b(\.\w+)*", statement.line or "")
    return f"{statement.filename}, line {statement.lineno}: {_unknown(written[0] if written else name)}"


def _validate(values: Mapping[str, Any]) -> Settings:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if key not in DEFAULTS:
            raise UserError(_unknown(key))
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
    if key.endswith(".body"):  # Its value may hold a credential.
        return f"{key}: {message}."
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
