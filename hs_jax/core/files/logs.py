"""Writes files so that neither a crash nor a full disk costs what was stored before."""

import contextlib
import errno
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hs_jax.core.errors import UserError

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


def write_whole(path: Path, lines: Iterable[str]) -> None:
    """Writes a file that, after a crash at any moment, is either as it was or complete."""
    partial = path.with_name(f".{path.name}.partial")
    with explaining_a_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w", encoding="utf-8") as file:
                file.writelines(lines)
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
    with explaining_a_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            last = b"".join(deque(file, maxlen=1))
            if is_torn(last):
                file.truncate(file.tell() - len(last))
            elif last and not last.endswith(b"\n"):
                file.write(b"\n")


def is_torn(last_line: bytes) -> bool:
    if not last_line or last_line.endswith(b"\n"):
        return False
    try:
        json.loads(last_line)
    except ValueError:
        return True
    return False


def whole_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line of a log that we append to, with its value. A last line that a crash tore is left out."""
    if not path.exists():
        return
    with path.open(encoding="utf-8", errors="replace", newline="\n") as file:
        for number, line in enumerate(file, start=1):
            try:
                if line.strip():
                    yield line.rstrip("\n") + "\n", json.loads(line)
            except ValueError as error:
                if line.endswith("\n"):
                    raise UserError(f"{path}, line {number} is damaged. Repair or delete that line.") from error
                return  # The rest of it may have been written by now, and is no line of its own.
