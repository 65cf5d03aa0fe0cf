"""Checks on what task files say, shared by the formats."""

import codecs
import dataclasses
import difflib
import hashlib
import importlib.util
import math
import posixpath
from collections.abc import Sequence
from typing import Any, TypeVar

import pydantic

from hs_jax.acting.tasks.needs import NETWORK
from hs_jax.core.errors import UserError, validated
from hs_jax.core.protocols import File, Grader, Task

WORKSPACE = "/root/.openclaw/workspace"
# ClawGym's evaluation tasks that cannot be done offline, by the digests of their prompts: its ids repeat.
_ONLINE = "a47ba7144f78 0170d0613bf7 8b5b61f0b48c f5c439ada610 cc2ce85ae346 e2e97937fa15 2177a56b1310 23d03d0de014"

Record = TypeVar("Record", bound=pydantic.BaseModel)


class ClawGymRecord(pydantic.BaseModel):
    """What a task may say in both of ClawGym's forms."""

    metadata: dict[str, Any] | None = None
    sandbox_image: str | None = None
    needs: list[str] | None = None
    timeout_seconds: pydantic.NonNegativeFloat | None = None

    def task(self, task_id: str, prompt: str, grader: Grader, **parts: Any) -> Task:
        online = hashlib.sha256(prompt.strip().encode(errors="replace")).hexdigest()[:12] in _ONLINE.split()
        needs, image = tuple(self.needs or [NETWORK] * online), self.sandbox_image or ""
        seconds = self.timeout_seconds or math.inf
        return Task(
            task_id, prompt, grader, workspace=WORKSPACE, image=image, needs=needs, max_seconds=seconds, **parts
        )


def parse_record(kind: type[Record], value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        raise UserError(f"{where}: a task must be a JSON object, or in YAML a mapping.")
    return validated(kind.model_validate, value, f"{where}:")


def parse_own_record(kind: type[Record], value: Any, where: str) -> Record:
    """Of a form that users write. Unknown fields are passed over, unless one looks like a slip for an absent one."""
    if isinstance(value, dict):
        absent = [name for name in kind.model_fields if name not in value]
        for name in (name for name in value if name not in kind.model_fields):
            if meant := difflib.get_close_matches(name.lower().replace("-", "_"), absent, n=1, cutoff=0.85):
                raise UserError(f"{where}: no field is named {name}. Did you mean {meant[0]}? If not, rename it.")
    return parse_record(kind, value, where)


def is_picture(path: str) -> bool:
    return path.lower().endswith((".png", ".jpg", ".jpeg", ".gif", ".webp"))


def workspace_path(path: str, where: str) -> str:
    """`path`, absolute or not, as a path relative to the workspace."""
    if "\\" in path:  # As one name, reward\test.py would be shown to the agent.
        raise UserError(f"{where}: write the path {path} with / between its parts.")
    relative = posixpath.relpath(posixpath.join(WORKSPACE, path), WORKSPACE) if "\0" not in path else ".."
    if relative.split("/")[0] == "..":
        raise UserError(f"{where}: {path!r} is outside the workspace, {WORKSPACE}.")
    return relative


def inline_file(path: str, content: str, where: str, modified: float = 0.0) -> File:
    """A file, or a folder, that a task spells out."""
    inside = workspace_path(path, where)
    if not path.endswith("/") and inside != ".":
        return File(inside, content.encode(errors="replace"), modified=modified)
    if content.strip():
        raise UserError(f"{where}: {path} is a folder, so it cannot have content. Name a file in it.")
    return File(f"{inside}/", b"", modified=modified)


def runnable(files: Sequence[File], where: str) -> tuple[File, ...]:
    """A grader's or a solution's files. A script saved on Windows would fail, and that would read as a reward of 0."""
    ready = []
    for file in files:
        if file.path.endswith((".sh", ".py")) and not _is_source(file):
            raise UserError(f"{where}: {file.path} is not UTF-8, so it cannot run. Save it as UTF-8 text.")
        if file.path.endswith(".sh"):
            file = dataclasses.replace(file, content=file.content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n"))
        ready.append(file)
    return tuple(ready)


def _is_source(script: File) -> bool:
    """Python reads UTF-8, or the encoding that a script declares. A shell reads any bytes but NUL."""
    try:
        if script.path.endswith(".py") and script.path.count("/") <= 1:  # A deeper one may be mere data.
            importlib.util.decode_source(script.content)
    except (SyntaxError, UnicodeDecodeError):
        return False
    return b"\0" not in script.content


def split_off_grader(files: Sequence[File]) -> tuple[tuple[File, ...], tuple[File, ...]]:
    """The files that the agent sees, and those under reward/ or Reward/, which it never does."""
    hidden = tuple(file for file in files if file.path.lower().startswith("reward/"))
    return tuple(file for file in files if not file.path.lower().startswith("reward/")), hidden


def as_first_split(files: Sequence[File]) -> list[File]:
    """For `TaskSuite.first_files`. The first release hid only what is under reward/."""
    hidden = runnable([file for file in files if file.path.startswith("reward/")], "")
    return [*(file for file in files if not file.path.startswith("reward/")), *hidden]
