"""Reads a workdir, here or in a bucket, while its run may be writing or may have crashed. It takes no lock."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

import pydantic

from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import BucketPath, is_url
from hs_jax.core.files.text import user_path
from hs_jax.core.trajectory.store import check_version

FORMAT_VERSION = 1  # Of each file that a report reads.
T = TypeVar("T")


@dataclass(frozen=True)
class Folder:
    path: Path | BucketPath
    damaged: Counter[str] = field(default_factory=Counter)  # Records left out, by file. Subfolders share it.

    @classmethod
    def at(cls, location: str) -> "Folder":
        return cls(BucketPath.parse(location) if is_url(location) else user_path(location).resolve())

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.path / name, self.damaged)

    def names(self) -> list[str]:
        if isinstance(self.path, BucketPath):
            files, folders = self.path.listing()
            return sorted([*files, *folders])
        return sorted(path.name for path in self.path.glob("*"))

    def read(self, name: str) -> bytes:
        """Empty if there is no such file."""
        with self._open(name) as file:
            return file.read()

    def record(self, name: str, kind: pydantic.TypeAdapter[T]) -> T | None:
        data = self.read(name)
        record = self._parse(data, name, kind) if data else None
        if data and record is None:
            self.damaged[str(self.path / name)] += 1
        return record

    def rows(self, name: str, kind: pydantic.TypeAdapter[T]) -> Iterator[T]:
        """One at a time. A torn last line is passed over; other lines that cannot be read are counted."""
        damaged = 0
        with self._open(name) as file:
            for line in file:
                if (row := self._parse(line, name, kind)) is not None:
                    yield row
                elif not line.endswith(b"\n"):
                    break  # The rest of it may have been written by now.
                elif line.strip():
                    damaged += 1
        if damaged:
            self.damaged[str(self.path / name)] = damaged

    def _parse(self, data: bytes, name: str, kind: pydantic.TypeAdapter[T]) -> T | None:
        try:
            value: Any = json.loads(data)
            if value["format_version"] != FORMAT_VERSION:
                check_version(value, FORMAT_VERSION, str(self.path / name))
            return kind.validate_python(value)
        except (ValueError, TypeError, KeyError, RecursionError):
            return None

    def _open(self, name: str) -> IO[bytes]:
        path = self.path / name
        if isinstance(path, BucketPath):
            return io.BytesIO(path.read_bytes() if path.stat() else b"")
        try:
            return path.open("rb")
        except (FileNotFoundError, NotADirectoryError):
            return io.BytesIO()
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
