"""Reads the records in a folder, here or in a bucket, while its run may be writing or may have crashed."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import BucketPath, names_in
from hs_jax.core.files.formats import Format, NewerFormatError
from hs_jax.core.files.logs import whole_lines
from hs_jax.core.files.text import raise_unreadable

T = TypeVar("T")


@dataclass(frozen=True)
class Folder:
    """A damaged record is an error. A reader that can do without it gives `damaged`, to note its line by file."""

    path: Path | BucketPath
    damaged: dict[str, set[int]] | None = None

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.path / name, self.damaged)

    def has(self, name: str) -> bool:
        path = self.path / name
        return path.is_file() if isinstance(path, Path) else bool(path.stat())

    def steps(self) -> dict[int, str]:
        """The names that belong to a step, in order."""
        matches = (re.fullmatch(r"step_(\d+)(\.jsonl)?", name) for name in names_in(self.path))
        return dict(sorted((int(match[1]), match[0]) for match in matches if match))

    def read(self, name: str) -> bytes:
        """Empty if there is no such file."""
        try:
            return (self.path / name).read_bytes() if self.has(name) else b""
        except OSError as error:
            raise_unreadable(error)

    def record(self, name: str, form: Format[T]) -> T | None:
        return self._parse(data, form, name, 1) if (data := self.read(name)) else None

    def rows(self, name: str, form: Format[T]) -> Iterator[T]:
        return (row for _, row in self.lines(name, form))

    def lines(self, name: str, form: Format[T]) -> Iterator[tuple[str, T]]:
        """Each line of a log with its value, one at a time."""
        for number, line in enumerate(whole_lines(self.path / name), start=1):
            text = line.decode(errors="replace")
            if text.strip() and (row := self._parse(text.lstrip("\ufeff"), form, name, number)) is not None:
                yield text, row

    def _parse(self, data: str | bytes, form: Format[T], name: str, line: int) -> T | None:
        where = f"{self.path}/{name}, line {line}"
        try:
            return form.parse(json.loads(data), where)
        except (ValueError, RecursionError) as error:
            if self.damaged is None:
                raise UserError(f"{where} is damaged. Repair or delete that line.") from error
        except UserError as error:
            if self.damaged is None or isinstance(error, NewerFormatError):
                raise
        self.damaged.setdefault(f"{self.path}/{name}", set()).add(line)
        return None
