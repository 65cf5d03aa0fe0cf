"""Checks on what task files say, shared by ClawGym's two forms."""

import posixpath
from collections.abc import Sequence
from typing import Any, TypeVar

import pydantic

from hs_jax.errors import UserError, describe_problems
from hs_jax.protocols import File

WORKSPACE = "/root/.openclaw/workspace"

Record = TypeVar("Record", bound=pydantic.BaseModel)


def parse_record(kind: type[Record], value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        raise UserError(f"{where}: a task must be a JSON object.")
    try:
        return kind.model_validate(value)
    except pydantic.ValidationError as error:
        raise UserError(f"{where}: {describe_problems(error)}.") from error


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
