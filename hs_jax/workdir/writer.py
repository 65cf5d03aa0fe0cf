"""A run's folder: its lock, its record of the config, and the rule for what a resume may change.

For a folder in a bucket the paths here are those of a local mirror, but for `checkpoints` and `compiled`.
"""

import contextlib
import dataclasses
import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hs_jax.core.config import flatten
from hs_jax.core.effects import Effect
from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import BucketPath, is_url
from hs_jax.core.files.logs import explaining_a_full_disk, whole_lines, write_json
from hs_jax.core.files.text import read_json, user_path
from hs_jax.core.settings import Settings, keys_with
from hs_jax.core.trajectory.store import EPISODE_LOG, check_version
from hs_jax.workdir.mirror import Mirror

FORMAT_VERSION = 1
_COMMIT_MARKER = "commit_success.txt"
# What a run may write over or remove.
_OUR_NAMES = (
    *("metrics.jsonl", "results.jsonl", "behaviours.jsonl", "tasks.json", "summary.json", "sandbox.json"),
    *("report.html", "checkpoints", "model", "episodes", "eval"),
)


class RunRecord(NamedTuple):
    command: str  # Such as train or eval.
    settings: Settings
    fingerprints: Mapping[str, str]
    trained_under: Sequence[str] = ()  # Harnesses, of this run and of those that it starts from.


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Touches neither disk nor network."""
        self._mirror = Mirror(BucketPath.parse(path), ("checkpoints", "compiled")) if is_url(path) else None
        self.path = self._mirror.local if self._mirror else user_path(path).resolve()
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.results = self.path / "results.jsonl"
        self.episodes = self.path / "episodes"
        self.evaluations = self.path / "eval"
        self.tensorboard = self.path / "tensorboard"
        self.model = self.path / "model"  # The config and tokenizer, so that an export needs nothing else.

    def __str__(self) -> str:
        """Where the user finds it: a path or a URL."""
        return str(self._mirror.remote if self._mirror else self.path)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """A copy has no lock, and a mirror of its own."""
        return Workdir, (str(self),)

    @property
    def checkpoints(self) -> Path:
        return (self._mirror.remote.for_orbax() if self._mirror else self.path) / "checkpoints"

    @property
    def compiled(self) -> str:
        """For JAX's persistent compile cache."""
        return str(self.checkpoints.with_name("compiled"))

    @classmethod
    def holding_a_run(cls, path: str) -> "Workdir | None":
        """A model's folder has a config.json too, but without our version in it."""
        workdir = cls(path)
        record = read_json(workdir.config) if workdir._has_config() else None
        return workdir if isinstance(record, dict) and "format_version" in record else None

    def episodes_of(self, step: int) -> Path:
        return self.episodes / f"step_{step:06d}.jsonl"

    def evaluation_of(self, step: int) -> Path:
        folder = self.evaluations / f"step_{step:06d}"
        if self._mirror and self._has_config():
            self._mirror.fetch(f"eval/{folder.name}")
        return folder

    def kept_steps(self) -> list[int]:
        """Orbax gives a checkpoint its plain number only once it is complete. In a bucket it adds a marker."""
        if self._mirror:
            folder = self._mirror.remote / "checkpoints"
            return sorted(int(n) for n in folder.listing()[1] if n.isdigit() and (folder / n / _COMMIT_MARKER).stat())
        return sorted(int(path.name) for path in self.checkpoints.glob("*") if path.name.isdigit())

    def kept_step(self, step: int | None) -> int:
        """`step` if it has a checkpoint, and for None the last that has."""
        self.read_record()
        if not (kept := self.kept_steps()):
            raise UserError(f"{self} has no checkpoint.")
        if step is not None and step not in kept:
            raise UserError(f"Step {step} is not kept. {self} has steps {', '.join(map(str, kept))}.")
        return kept[-1] if step is None else step

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        held = self._lock_bucket(self._mirror) if self._mirror else self._lock_folder()
        with explaining_a_full_disk(self.path), held:
            yield

    def sync(self) -> None:
        """Gives a bucket all that was written, or raises if the lock is lost. Outside `lock` it does nothing."""
        if self._mirror:
            self._mirror.sync()

    @contextlib.contextmanager
    def _lock_bucket(self, mirror: Mirror) -> Iterator[None]:
        with mirror.lock():
            files, folders = mirror.remote.listing()
            self._refuse_if_foreign([*files, *folders])
            mirror.fetch(f"episodes/{EPISODE_LOG}")
            yield

    @contextlib.contextmanager
    def _lock_folder(self) -> Iterator[None]:
        """The kernel holds the lock for this process, so a killed run never leaves a stale one."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._refuse_if_foreign([path.name for path in self.path.iterdir()])
            file = (self.path / ".lock").open("a")
        except OSError as error:
            raise UserError(f"Cannot use the workdir {self}: {error.strerror}.") from error
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UserError(f"Another run is using {self}. Stop it, or choose another --workdir.") from error
            yield

    def _refuse_if_foreign(self, names: Sequence[str]) -> None:
        if self.config.name not in names and (foreign := [name for name in _OUR_NAMES if name in names]):
            raise UserError(f"{self} is no run's workdir, yet holds {foreign[0]}. Choose another --workdir.")

    def _has_config(self) -> bool:
        """A reader, which takes no lock, fills its mirror here."""
        if self._mirror and not self.path.exists():
            self._mirror.open()
        return self.config.is_file()

    def read_record(self) -> dict[str, Any]:
        if not self._has_config():
            raise UserError(f"{self} is not a workdir: it has no config.json.")
        record = read_json(self.config)
        check_version(record, FORMAT_VERSION, f"{self}/{self.config.name}")
        return record

    def write_record(self, run: RunRecord, dtype: str = "auto") -> None:
        """`dtype` is the one chosen. It stays `auto` for a run that computes nothing here."""
        earlier = self.read_record()["fingerprints"] if self.config.exists() and self._has_progress() else {}
        record = {
            "format_version": FORMAT_VERSION,
            "command": run.command,
            "config": dataclasses.asdict(run.settings),
            "fingerprints": earlier | dict(run.fingerprints),  # Results under an agent left out this time stay.
            "trained_under": run.trained_under,
        }
        write_json(self.config, record if dtype == "auto" else record | {"dtype": dtype})

    def stored_dtype(self) -> str | None:
        """What a resume on a CPU computes in. A record without one is of a time when that was always float32."""
        return self.read_record().get("dtype", "float32") if self.config.exists() and self._has_progress() else None

    def check_same_run(self, run: RunRecord) -> None:
        """Refuses, by name, each change that would make this a different run from the one stored."""
        if not self.config.exists():
            return
        stored = self.read_record()["fingerprints"]
        edited = [key for key, digest in run.fingerprints.items() if stored.get(key, digest) != digest]
        changes = [*self._changed_keys(run.command, run.settings).values()]
        changes += [f"  what {key} names is not what it was" for key in edited]
        if changes and self._has_progress():
            advice = "Restore these to resume, or choose another --workdir."
            raise UserError("\n".join([f"{self} holds a different run:", *changes, advice]))

    def changes_to(self, command: str, settings: Settings, also: Sequence[str] = ()) -> dict[str, str]:
        """A line for each changed key that matters to a resume, or is among `also`. None before any progress."""
        changes = self._changed_keys(command, settings, also)
        return changes if self._has_progress() else {}

    def _changed_keys(self, command: str, settings: Settings, also: Sequence[str] = ()) -> dict[str, str]:
        record = self.read_record()
        if record["command"] != command:
            raise UserError(f"{self} belongs to `hs-jax {record['command']}`. Choose another --workdir.")
        ignored = Effect.TRAINING if command in ("eval", "serve") else Effect(0)
        free = keys_with(Effect.FREE_ON_RESUME | ignored)
        # A key that the stored run did not know yet stood at its default.
        before = flatten(dataclasses.asdict(Settings())) | flatten(record["config"])
        return {
            key: f"  {key} was {before[key]!r} and is now {value!r}"
            for key, value in flatten(dataclasses.asdict(settings)).items()
            if value != before[key] and (key in also or key not in free)
        }

    def forget_after(self, step: int) -> None:
        """Later steps are run again. At step 0 the config or a grader may be another, so its evaluation goes too."""

        def is_later(name: str) -> bool:
            match = re.match(r"episodes/step_(\d+)\.jsonl$|eval/step_(\d+)(/|$)", name)
            return match is not None and (int(match[1] or match[2]) > step or step == 0)

        for path in (*self.episodes.glob("step_*"), *self.evaluations.glob("step_*")):
            if is_later(f"{path.parent.name}/{path.name}"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if self._mirror:
            self._mirror.forget(is_later)
            self._remove_torn_checkpoints(self._mirror.remote / "checkpoints")

    def _remove_torn_checkpoints(self, folder: BucketPath) -> None:
        """Orbax would, but while it lists the folder, which fails if a torn first checkpoint was all that it held."""
        self.sync()  # Another run's checkpoint in progress looks the same, so the lock must be ours.
        kept = self.kept_steps()
        for torn in (folder / name for name in folder.listing()[1] if name.isdigit() and int(name) not in kept):
            for name, generation in torn.listing(deep=True)[0].items():
                (torn / name).remove(generation)

    def _has_progress(self) -> bool:
        """Until then anything may change, as after a first try with a wrong config."""
        graded = any(row["reward"] is not None for _, row in whole_lines(self.results))
        served = not self.results.exists() and any(whole_lines(self.episodes / EPISODE_LOG))
        return graded or served or any(whole_lines(self.metrics)) or bool(self.kept_steps())
