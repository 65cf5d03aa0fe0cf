"""Reads the files of a task. One that was downloaded must not be able to reach any other file of the host."""

import posixpath
import stat
from pathlib import Path

from hs_jax.core.errors import UserError
from hs_jax.core.files.text import files_under
from hs_jax.core.protocols import File

MAX_BYTES = 1 << 30  # Of a folder or an asset. Each episode holds its task's files in memory.


def read_tree(root: Path, mount: str) -> list[File]:
    """With its empty folders. Empty if it does not exist."""
    paths = files_under(root, empty_folders=True) if root.exists() else []
    if link := next(filter(Path.is_symlink, [root, *paths]), None):
        raise UserError(f"{link} is a symbolic link. Tasks must hold their files themselves.")
    statuses = {path: path.stat() for path in paths}
    _check_size(root, sum(status.st_size for status in statuses.values()))
    files = []
    for path, status in statuses.items():
        inside = posixpath.normpath(posixpath.join(mount, path.relative_to(root)))
        if stat.S_ISREG(status.st_mode):
            files.append(File(inside, path.read_bytes(), bool(status.st_mode & 0o100), status.st_mtime))
        elif not stat.S_ISDIR(status.st_mode):
            raise UserError(f"{path} is a pipe, a socket or a device. A task can hold only files and folders.")
        elif inside != ".":
            files.append(File(f"{inside}/", b"", modified=status.st_mtime))
    return files


def read_inside(folder: Path, name: str) -> bytes | None:
    """None if it does not exist."""
    if "\0" in name or not (path := folder / name).resolve().is_relative_to(folder.resolve()):
        raise UserError(f"A task names {name!r}, which is outside {folder}.")
    if not path.exists():
        return None
    _check_size(path, path.stat().st_size)
    return path.read_bytes()


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{path} holds over {MAX_BYTES >> 30} GB. Give tasks such data through sandbox.mounts.")
