"""The one reader of a workdir. It takes no lock and writes nothing, so it is safe beside a live run."""

import functools
import os
from collections.abc import Container
from pathlib import Path
from typing import Any

from hs_jax.core.config import DEFAULTS, flatten
from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import BucketPath, is_url, names_in
from hs_jax.core.files.logs import whole_lines
from hs_jax.core.files.text import read_json, user_path
from hs_jax.core.settings import keys_free_on_resume
from hs_jax.core.trajectory.atif.load import holds_atif
from hs_jax.workdir import layout
from hs_jax.workdir.folder import Folder
from hs_jax.workdir.layout import RunRecord
from hs_jax.workdir.mirror import Mirror

_COMMIT_MARKER = "commit_success.txt"


class StoredRun:
    def __init__(self, location: str | os.PathLike[str], damaged: dict[str, set[int]] | None = None) -> None:
        """Touches neither disk nor network. `damaged` is as for a `Folder`."""
        self.home = BucketPath.parse(location) if is_url(location) else user_path(location).resolve()
        self.folder = Folder(self.home, damaged)

    def __str__(self) -> str:
        return str(self.home)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """A copy, as another host gets, only reads."""
        return StoredRun, (str(self),)

    @staticmethod
    def at(location: str) -> "StoredRun | None":
        return run if (run := StoredRun(location)).exists() else None

    def exists(self) -> bool:
        """A model's folder has a config.json too, but without our version in it."""
        record = read_json(self.folder.path / layout.CONFIG) if self.folder.has(layout.CONFIG) else None
        return isinstance(record, dict) and "format_version" in record

    def read_record(self) -> RunRecord:
        if not self.exists():
            raise UserError(
                f"{self} is not a workdir: it has no config.json that hs-jax wrote. "
                "Name the --workdir of train, sft, eval or serve."
            )
        return layout.RUN_RECORD.parse(read_json(self.folder.path / layout.CONFIG), f"{self}/{layout.CONFIG}")

    def read_metrics(self) -> list[dict[str, Any]]:
        return list(self.folder.rows(layout.METRICS, layout.METRICS_ROW))

    @functools.cached_property
    def model(self) -> Path:
        """The model's config and tokenizer, on this machine."""
        if isinstance(self.home, Path):
            return self.home / layout.MODEL
        (mirror := Mirror(self.home)).open()
        return mirror.local / layout.MODEL

    @property
    def checkpoints(self) -> Path:
        return (self.home if isinstance(self.home, Path) else self.home.for_orbax()) / layout.CHECKPOINTS

    @property
    def start(self) -> Path:
        return self.checkpoints.with_name(layout.START)

    @property
    def compiled(self) -> str:
        """For JAX's persistent compile cache."""
        return str(self.checkpoints.with_name(layout.COMPILED))

    def kept_steps(self, under: str = layout.CHECKPOINTS) -> list[int]:
        """Orbax gives a checkpoint its plain number only once it is complete. In a bucket it adds a marker."""
        folder = self.home / under
        steps = sorted(int(name) for name in names_in(folder) if name.isdigit())
        return [step for step in steps if isinstance(folder, Path) or (folder / str(step) / _COMMIT_MARKER).stat()]

    def kept_step(self, step: int | None) -> int:
        """`step` if it has a checkpoint, and for None the last that has."""
        self.read_record()
        if not (kept := self.kept_steps()):
            raise UserError(f"{self} has no checkpoint.")
        if step is not None and step not in kept:
            raise UserError(f"Step {step} is not kept. {self} has steps {', '.join(map(str, kept))}.")
        return kept[-1] if step is None else step

    def has_progress(self) -> bool:
        """Until then anything may change, as after a first try with a wrong config."""
        if not self.folder.has(layout.CONFIG):
            return False
        if self._has_lines(layout.METRICS) or self.kept_steps():
            return True
        if self.folder.has(layout.RESULTS):
            return any(result.reward is not None for result in self.folder.rows(layout.RESULTS, layout.RESULT))
        return self._has_lines(layout.EPISODE_LOG)  # A server keeps no other record.

    def _has_lines(self, log: str) -> bool:
        return any(line.strip() for line in whole_lines(self.folder.path / log))

    def changes_to(self, run: RunRecord, also: Container[str] = ()) -> dict[str, str]:
        """A line for each of the `differences`."""
        return {
            key: f"  {key} was {old!r} and is now {new!r}" for key, (old, new) in self.differences(run, also).items()
        }

    def differences(self, run: RunRecord, also: Container[str] = ()) -> dict[str, tuple[Any, Any]]:
        """Both values of each changed key that matters to a resume, or is among `also`. None before any progress."""
        stored = self.read_record()
        if stored.command != run.command:
            raise UserError(f"{self} belongs to `hs-jax {stored.command}`. Choose another --workdir.")
        if not self.has_progress():
            return {}
        free = keys_free_on_resume(run.command)
        # A key that the stored run did not know yet stood at its default.
        before, now = (DEFAULTS | flatten(record.config) for record in (stored, run))
        keys = [key for key in DEFAULTS if now[key] != before[key] and (key in also or key not in free)]
        return {key: (before[key], now[key]) for key in keys}


def is_imported(location: str) -> bool:
    """Whether it names ATIF trajectories. A workdir stays one, whatever has been exported into it."""
    return holds_atif(location) and not StoredRun(location).exists()
