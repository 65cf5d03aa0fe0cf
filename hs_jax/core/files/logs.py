"""Writes files, and reads logs, so that neither a crash nor a full disk costs what was stored before."""

import contextlib
import errno
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import BucketPath

_NO_ROOM = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT)))


class DiskFullError(UserError):
    pass


def lack_of_room(error: BaseException | None) -> str:
    """The system's words for it, if that caused `error`. Tensorstore gives only those, in a `ValueError`."""
    if error is None:
        return ""
    said = str(error) if isinstance(error, OSError | ValueError) else ""
    return next((words for words in _NO_ROOM if words in said), "") or lack_of_room(error.__cause__)


@contextlib.contextmanager
def explaining_a_full_disk(place: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not (reason := lack_of_room(error)):
            raise
        raise DiskFullError(
            f"Cannot write to {getattr(error, 'filename', None) or place}: {reason}. "
            "What was stored before is whole. Make room, and try again."
        ) from error


def write_whole(path: Path, content: Iterable[str] | bytes) -> None:
    """Writes a file that, after a crash at any moment, is either as it was or complete."""
    partial = path.with_name(f".{path.name}.partial")
    with explaining_a_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.writelines([content] if isinstance(content, bytes) else map(str.encode, content))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, [json.dumps(value, indent=2), "\n"])


def append_line(path: Path, line: str, *, durable: bool = False) -> None:
    """Wholly or not at all, since the next line would be joined to half of one. A durable line outlasts a power cut."""
    size = path.stat().st_size
    with explaining_a_full_disk(path):
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(line)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError:
            os.truncate(path, size)
            raise


def mend_log(path: Path) -> None:
    """Makes a log, or cuts a torn last line off it. In place, as the disk may have no room for a copy."""
    whole = sum(map(len, whole_lines(path)))
    with explaining_a_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            if whole > file.tell():  # The last line lost only its end.
                file.write(b"\n")
            elif whole < file.tell():
                file.truncate(whole)


def whole_lines(path: Path | BucketPath) -> Iterator[bytes]:
    """The lines of a log, if there is one, without a last line that a crash tore or that is still being written."""
    try:
        with path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    yield line
                    continue
                with contextlib.suppress(ValueError, RecursionError):
                    json.loads(line)
                    yield line + b"\n"
                return  # The rest of it may have been written by now, and is no line of its own.
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
