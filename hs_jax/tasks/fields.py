"""Checks on what task files say, shared by the formats."""

import dataclasses
import hashlib
import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from hs_jax.errors import UserError, describe_problems
from hs_jax.protocols import File, Task
from hs_jax.tasks.needs import NETWORK

WORKSPACE = "/root/.openclaw/workspace"
# ClawGym's evaluation tasks that cannot be done offline, by the digests of their prompts: its ids repeat.
_ONLINE = "a47ba7144f78 0170d0613bf7 8b5b61f0b48c f5c439ada610 cc2ce85ae346 e2e97937fa15 2177a56b1310 23d03d0de014"

Record = TypeVar("Record", bound=pydantic.BaseModel)


def parse_record(kind: type[Record], value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        raise UserError(f"{where}: a task must be a JSON object, or in YAML a mapping.")
    try:
        return kind.model_validate(value)
    except pydantic.ValidationError as error:
        raise UserError(f"{where}: {describe_problems(error)}.") from error


def parse_yaml(text: str, where: Path) -> Any:
    try:
        return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{where}: not valid YAML ({' '.join(str(error).split())}).") from error


def read_inside(folder: Path, name: str) -> bytes | None:
    """None if it does not exist. A downloaded task must not name any other file of the host."""
    if "\0" in name or not (path := folder / name).resolve().is_relative_to(folder.resolve()):
        raise UserError(f"A task names {name!r}, which is outside {folder}.")
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def is_picture(path: str) -> bool:
    return path.lower().endswith((".png", ".jpg", ".jpeg", ".gif", ".webp"))


def with_needs(task: Task, stated: Sequence[str] | None) -> Task:
    online = hashlib.sha256(task.prompt.strip().encode(errors="replace")).hexdigest()[:12] in _ONLINE.split()
    return dataclasses.replace(task, needs=tuple(stated or [NETWORK] * online))


def workspace_path(path: str, where: str) -> str:
    """`path`, absolute or not, as a path relative to the workspace."""
    relative = posixpath.relpath(posixpath.join(WORKSPACE, path), WORKSPACE) if "\0" not in path else ".."
    if relative.split("/")[0] == "..":
        raise UserError(f"{where}: {path!r} is outside the workspace, {WORKSPACE}.")
    return relative


def split_off_grader(files: Sequence[File]) -> tuple[tuple[File, ...], tuple[File, ...]]:
    """The files that the agent sees, and those under reward/, which it never does."""
    hidden = tuple(file for file in files if file.path.startswith("reward/"))
    return tuple(file for file in files if not file.path.startswith("reward/")), hidden
