"""The one writer of a workdir, which holds its lock.

For a workdir in a bucket the paths here are those of a local mirror, which is filled when the lock is taken.
"""

import contextlib
import dataclasses
import fcntl
import itertools
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from hs_jax.core.effects import Effect
from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import BucketPath, names_in
from hs_jax.core.files.formats import LOADS_MORE
from hs_jax.core.files.logs import explaining_a_full_disk, write_json
from hs_jax.core.settings import keys_with
from hs_jax.core.terminal import warn
from hs_jax.workdir import layout
from hs_jax.workdir.folder import Folder
from hs_jax.workdir.layout import RunRecord
from hs_jax.workdir.mirror import Mirror
from hs_jax.workdir.reader import StoredRun

_OF_A_STEP = re.compile(rf"{layout.EPISODES}/step_(\d+)\.jsonl$|{layout.EVALUATIONS}/step_(\d+)(/|$)")
_TASK_KEYS, _MAX_NAMED = ("tasks.train", "eval.tasks"), 10
# What a run may write over or remove.
_OUR_NAMES = (
    *(layout.METRICS, layout.RESULTS, layout.BEHAVIOURS, layout.TASKS, layout.SUMMARY, layout.SANDBOX),
    *(layout.REPORT, layout.CHECKPOINTS, layout.MODEL, layout.EPISODES, layout.EVALUATIONS),
    *(layout.START, layout.BEST),
)


class Workdir(StoredRun):
    def __init__(self, location: str | os.PathLike[str]) -> None:
        super().__init__(location)
        self._mirror = Mirror(self.home) if isinstance(self.home, BucketPath) else None
        self.path = self._mirror.local if self._mirror else Path(str(self))
        self.folder, self.model = Folder(self.path), self.path / layout.MODEL
        self.metrics, self.tensorboard = self.path / layout.METRICS, self.path / layout.TENSORBOARD

    def episodes_of(self, step: int) -> Path:
        return self.path / layout.EPISODES / f"{layout.step_name(step)}.jsonl"

    def evaluation_of(self, step: int) -> Path:
        name = f"{layout.EVALUATIONS}/{layout.step_name(step)}"
        if self._mirror:
            self._mirror.fetch(name)
        return self.path / name

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        held = self._lock_bucket(self._mirror) if self._mirror else self._lock_folder()
        with explaining_a_full_disk(self.path), held:
            yield

    def sync(self) -> None:
        """Gives a bucket all that was written, or raises if the lock is lost. Outside `lock` it does nothing."""
        if self._mirror:
            self._mirror.sync()

    def check_same_run(self, run: RunRecord, change: bool = False) -> None:
        """Refuses, by name, each change that would make this a different run. `change` allows the steerable keys."""
        if not self.folder.has(layout.CONFIG):
            return
        stored, lines = self._fingerprints(), self.changes_to(run)
        steerable = [key for key in keys_with(Effect.STEERABLE) if key in lines and run.command in ("train", "sft")]
        refused = [line for key, line in lines.items() if not (change and key in steerable)]
        if changes := [*refused, *_edits(stored, run.fingerprints)]:
            advice = "Restore these to resume, or choose another --workdir."
            if steerable and not change:
                advice += f" To go on with the new {', '.join(steerable)}, add --change."
            raise UserError("\n".join([f"{self} holds a different run:", *changes, advice]))
        for key, digest in run.fingerprints.items():
            if key.startswith(layout.SOURCE) and stored.get(key, digest) != digest:
                warn(f"Since {self} last ran, {key} was edited. Earlier scores may not compare.")
        for key in (key for key in _TASK_KEYS if key in stored and not layout.task_digests(key, stored)):
            digests = layout.task_digests(key, run.fingerprints)
            if tasks := [task for task, digest in digests.items() if digest.endswith(LOADS_MORE)]:
                warn(
                    f"The release that began this run read {len(tasks)} tasks in part or not at all, such as "
                    f"{', '.join(tasks[:3])}. They are whole from now on, so earlier results may not compare."
                )

    def write_record(self, run: RunRecord, dtype: str = "auto") -> None:
        fingerprints = self._fingerprints() | run.fingerprints  # Results under an agent left out this time stay.
        record = dataclasses.replace(run, fingerprints=fingerprints, dtype=dtype)
        write_json(self.path / layout.CONFIG, layout.RUN_RECORD.dump(record))

    def forget_after(self, step: int) -> None:
        """Later steps are run again. At step 0 the config or a grader may be another, so its evaluation goes too."""

        def is_later(name: str) -> bool:
            match = _OF_A_STEP.match(name)
            return match is not None and (int(match[1] or match[2]) > step or step == 0)

        for path in list(self.path.glob("*/step_*")):
            if is_later(f"{path.parent.name}/{path.name}"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if self._mirror:
            self._mirror.forget(is_later)
            self._remove_torn_checkpoints(self._mirror.remote / layout.CHECKPOINTS)

    def forget_start(self) -> None:
        """Removes a branch's copy of its first weights, whole or torn."""
        if not (self.folder.has(layout.CONFIG) and self.read_record().parent):
            return
        if self._mirror:
            self.sync()  # The lock must be ours.
            _remove_objects(self._mirror.remote / layout.START)
        elif (self.path / layout.START).exists():
            shutil.rmtree(self.path / layout.START)

    def set_evaluations_aside(self) -> str:
        """Moves them to a folder that nothing reads, and returns its name. It is empty if there are none."""
        if self._mirror:
            self._mirror.fetch(layout.EVALUATIONS)
        if not (folders := list(self.path.glob(f"{layout.EVALUATIONS}/step_*"))):
            return ""
        names = (f"{layout.EVALUATIONS}/before_change_{number}" for number in itertools.count(1))
        aside = next(name for name in names if not (self.path / name).exists())
        for folder in folders:
            shutil.copytree(folder, self.path / aside / folder.name)
        self.sync()  # A bucket gets the copies before it loses the originals.
        for folder in folders:
            shutil.rmtree(folder)
        self.sync()
        return aside

    def _fingerprints(self) -> dict[str, str]:
        return self.read_record().fingerprints if self.has_progress() else {}

    @contextlib.contextmanager
    def _lock_bucket(self, mirror: Mirror) -> Iterator[None]:
        with mirror.lock():
            self._refuse_if_foreign()
            mirror.fetch(layout.EPISODE_LOG)
            yield

    @contextlib.contextmanager
    def _lock_folder(self) -> Iterator[None]:
        """The kernel holds the lock for this process, so a killed run never leaves a stale one."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._refuse_if_foreign()
            file = (self.path / ".lock").open("a")
        except OSError as error:
            raise UserError(f"Cannot use the workdir {self}: {error.strerror}.") from error
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UserError(f"Another run is using {self}. Stop it, or choose another --workdir.") from error
            yield

    def _refuse_if_foreign(self) -> None:
        names = names_in(self.home)
        if layout.CONFIG not in names and (foreign := [name for name in _OUR_NAMES if name in names]):
            raise UserError(f"{self} is no run's workdir, yet holds {foreign[0]}. Choose another --workdir.")

    def _remove_torn_checkpoints(self, folder: BucketPath) -> None:
        """Orbax would, but while it lists the folder, which fails if a torn first checkpoint was all that it held."""
        self.sync()  # Another run's checkpoint in progress looks the same, so the lock must be ours.
        kept = self.kept_steps()
        for torn in (folder / name for name in folder.listing()[1] if name.isdigit() and int(name) not in kept):
            _remove_objects(torn)


def _remove_objects(folder: BucketPath) -> None:
    """From the top down, so that a checkpoint first loses the marker that calls it complete."""
    for name, generation in sorted(folder.listing(deep=True)[0].items(), key=lambda item: item[0].count("/")):
        (folder / name).remove(generation)


def _edits(stored: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    for key, digest in now.items():
        is_of_one_task = key.startswith(_TASK_KEYS) and key not in _TASK_KEYS
        if key in stored and not is_of_one_task and not key.startswith(layout.SOURCE):
            tasks = _edited_tasks(layout.task_digests(key, stored), layout.task_digests(key, now))
            if tasks or stored[key] != digest:
                yield from [f"  what {key} names is not what it was", *tasks]


def _edited_tasks(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    edited = [task for task in {**before, **now} if before.get(task) != now.get(task)] if before else []
    lines = [f"    {t} {'is new' if t not in before else 'was edited' if t in now else 'is gone'}" for t in edited]
    return lines[:_MAX_NAMED] + [f"    and {len(lines) - _MAX_NAMED} more"] * (len(lines) > _MAX_NAMED)
