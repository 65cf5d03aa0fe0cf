"""Weights on storage that the servers share. Nothing is ever renamed, so a mounted bucket will do."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from hs_jax.core.errors import UserError

COMMIT_MARKER = "committed.json"  # Written last, with the size of every file.


class Exports:
    """Runs may share `folder`: each touches only the exports of its own `owner`, even those of a killed process."""

    def __init__(self, folder: Path, owner: str, save: Callable[[Any, Path], None]) -> None:
        self._folder, self._save = folder, save
        self._prefix = f"weights-{hashlib.blake2b(owner.encode(), digest_size=6).hexdigest()}-"

    def write(self, weights: Any, label: str) -> Path:
        out = self._folder / f"{self._prefix}{label}"
        try:
            out.mkdir(parents=True)
            self._save(weights, out)
            (out / COMMIT_MARKER).write_text(json.dumps({file.name: file.stat().st_size for file in out.iterdir()}))
        except OSError as error:
            shutil.rmtree(out, ignore_errors=True)
            raise UserError(f"Cannot write the weights to {out}: {error.strerror}. Check sglang.exports.") from error
        return out

    def remove(self, keep: Collection[Path] = ()) -> None:
        for old in set(self._folder.glob(f"{self._prefix}*")).difference(keep):
            with contextlib.suppress(OSError):  # What stays is tried again next time.
                (old / COMMIT_MARKER).unlink(missing_ok=True)
                shutil.rmtree(old)
