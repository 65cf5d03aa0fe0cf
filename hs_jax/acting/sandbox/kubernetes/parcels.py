"""A pod cannot mount the trainer's files, so each mount is sent to it as an archive."""

import functools
import hashlib
import os
import tarfile
import tempfile
import threading
from pathlib import Path
from typing import IO

from hs_jax.acting.sandbox.layout import parse_mounts
from hs_jax.core.errors import SandboxError

_MAKING = threading.Lock()


class Parcel:
    def __init__(self, source: Path) -> None:
        statuses = {str(path.relative_to(source)): path.lstat() for path in sorted([source, *source.rglob("*")])}
        stamps = [(name, status.st_mode, status.st_size, status.st_mtime_ns) for name, status in statuses.items()]
        self.name = hashlib.sha256(ascii((source, stamps)).encode()).hexdigest()[:32]
        self.size = sum(status.st_size for status in statuses.values())
        self._source, self._packing = source, threading.Lock()
        self._archive: IO[bytes] | None = None

    def pack(self) -> int:
        """Once, and only if some pod lacks it. Returns the archive's length."""
        with self._packing:
            if not self._archive:
                file = tempfile.TemporaryFile()  # noqa: SIM115
                with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as archive:
                    archive.add(self._source, "item", filter=_as_roots)
                file.flush()
                self._archive = file
            return os.fstat(self._archive.fileno()).st_size

    def read(self, start: int, length: int) -> bytes:
        assert self._archive
        return os.pread(self._archive.fileno(), length, start)


def parcels_for(mounts: str) -> dict[str, Parcel]:
    """By the path inside."""
    try:
        with _MAKING:
            return {target: parcel_of(source) for source, target in parse_mounts(mounts)}
    except OSError as error:
        raise SandboxError(f"A mount cannot be read: {error}") from error


@functools.cache
def parcel_of(source: str) -> Parcel:
    return Parcel(Path(source))


def _as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member
