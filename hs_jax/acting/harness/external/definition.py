"""An agent's definition: a TOML file that says what to install and how to start it. See `docs/agents.md`."""

import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jinja2
import pydantic

from hs_jax.core.design.sets import shipped_agents
from hs_jax.core.errors import UserError, validated
from hs_jax.core.files.text import shipped_folder, user_path
from hs_jax.core.files.toml_tables import Table, read_toml
from hs_jax.core.trajectory.tree import CallRole

INSTALL_PATH = "/opt/agent"  # Where the sandbox sees the installation.

_TEMPLATES = jinja2.Environment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)

Text = Annotated[str, pydantic.BeforeValidator(lambda value: str(value) if type(value) is int else value)]
Package = Annotated[str, pydantic.Field(pattern=r"^[^-\s]")]  # Never an option of the installer.


def _not_matching_everything(pattern: re.Pattern[str]) -> re.Pattern[str]:
    if pattern.search(""):
        raise ValueError("it matches an empty text, so it would match every call")
    return pattern


Pattern = Annotated[re.Pattern[str], pydantic.AfterValidator(_not_matching_everything)]


class Packages(Table):
    conda: tuple[Package, ...] = ()
    npm: tuple[Package, ...] = ()
    pip: tuple[Package, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.conda, *self.npm, *self.pip)


class CanonicalNames(Table):
    tools: dict[str, str] = pydantic.Field(
        default={}
    )  # The agent's name to ours; `file_editor.read` also sets the action.
    parameters: dict[str, str] = pydantic.Field(default={})


class Definition(Table):
    extends: str = ""  # Gone once the files are merged. It is here to be suggested.
    install: Packages = Packages()
    command: tuple[Text, ...] = pydantic.Field(min_length=1)
    arguments: tuple[Text, ...] = ()
    stdin: str = ""
    environment: dict[str, Text] = pydantic.Field(default={})
    files: dict[str, str] = pydantic.Field(default={})
    mounts: dict[str, str] = pydantic.Field(default={})  # The path inside to the path on the host.
    summary: Pattern | None = None
    subagent: Pattern | None = None
    canonical: CanonicalNames = CanonicalNames()

    @property
    def digest(self) -> str:
        """Covers mounted files, but not where they lie, nor mounted folders, in which a run itself may write."""
        digest = hashlib.sha256(self.model_dump_json(exclude={"mounts"}, exclude_defaults=True).encode())
        for inside, source in self.mounts.items():
            digest.update(inside.encode() + (Path(source).read_bytes() if Path(source).is_file() else b""))
        return digest.hexdigest()

    @property
    def role_patterns(self) -> dict[CallRole, re.Pattern[str]]:
        patterns: dict[CallRole, Pattern | None] = {"summary": self.summary, "subagent": self.subagent}
        return {role: pattern for role, pattern in patterns.items() if pattern}


@functools.cache
def load_definition(name: str) -> Definition:
    path = _file_of(name, Path())
    return validated(Definition.model_validate, _read(path, ()), f"{path} is not an agent's definition.")


def files_of(name: str, folder: Path) -> Iterator[Path]:
    """The files of a valid definition, and what they mount."""
    table = read_toml(path := _file_of(name, folder))
    yield path
    yield from (path.parent / user_path(str(source)) for source in table.get("mounts", {}).values())
    if "extends" in table:
        yield from files_of(str(table["extends"]), path.parent)


def fill_in(text: str, values: dict[str, Any]) -> str:
    return _compiled(text).render(values)


@functools.lru_cache(maxsize=512)
def _compiled(text: str) -> jinja2.Template:
    return _TEMPLATES.from_string(text)


def _file_of(name: str, folder: Path) -> Path:
    return shipped_folder("sandboxes") / f"{name}.toml" if name in shipped_agents() else folder / user_path(name)


def _read(path: Path, extending: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in extending:
        raise UserError(f"{path} extends itself.")
    table = read_toml(path)
    if isinstance(mounts := table.get("mounts"), dict):
        table["mounts"] = {inside: _mount_source(path, inside, str(source)) for inside, source in mounts.items()}
    if "extends" not in table:
        return table
    return _merged(_read(_file_of(str(table.pop("extends")), path.parent), (*extending, path.resolve())), table)


def _mount_source(definition: Path, inside: str, source: str) -> str:
    path = (definition.parent / user_path(source)).resolve()
    if not inside.startswith("/") or not path.exists():
        raise UserError(f'{definition}: write a mount as "/path/inside" = "an existing path", not {inside} = {source}.')
    return str(path)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _merged(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }
