"""Reads the records in a folder, here or in a bucket, while its run may be writing or may have crashed."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import BucketPath, names_in
from hs_jax.core.files.formats import Format, NewerFormatError
from hs_jax.core.files.logs import whole_lines
from hs_jax.core.files.text import read_json
from hs_jax.workdir.layout import step_of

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
        return dict(sorted((step, name) for name in names_in(self.path) if (step := step_of(name)) is not None))

    def record(self, name: str, form: Format[T]) -> T | None:
        path = self.path / name
        try:
            return form.parse(read_json(path), str(path)) if self.has(name) else None
        except UserError as error:
            self._leave_out(path, 1, error)
            return None

    def rows(self, name: str, form: Format[T]) -> Iterator[T]:
        return (row for _, row in self.lines(name, form))

    def lines(self, name: str, form: Format[T]) -> Iterator[tuple[str, T]]:
        """Each line of a log with its value, one at a time."""
        path = self.path / name
        for number, line in enumerate(whole_lines(path), start=1):
            where = f"{path}, line {number}"
            try:
                if line.strip():
                    yield line.decode(), form.parse(json.loads(line), where)
            except (ValueError, RecursionError):
                self._leave_out(path, number, UserError(f"{where} is damaged. Repair or delete that line."))
            except UserError as error:
                self._leave_out(path, number, error)

    def _leave_out(self, path: Path | BucketPath, line: int, error: UserError) -> None:
        if self.damaged is None or isinstance(error, NewerFormatError):
            raise error
        self.damaged.setdefault(str(path), set()).add(line)
