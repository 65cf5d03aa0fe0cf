"""A run's folder: its lock, its record of the config, and the rule for what a resume may change."""

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hs_jax.config import flatten
from hs_jax.errors import UserError
from hs_jax.settings import Settings
from hs_jax.textfiles import read_json, user_path
from hs_jax.trajectory.store import check_version, whole_lines, write_whole

FORMAT_VERSION = 1

# These change how fast a run goes, how long, or where its inputs lie, but not what it computes. The inputs
# themselves are compared by fingerprint.
_NEVER_MATTER = (
    "train.steps",
    "train.row_tokens",
    "train.skip_flat_groups",
    "sft.epochs",
    "checkpoint.",
    "mesh.",
    "engine.cache_gb",
    "engine.max_batch",
    "model.remat",
    "rollout.concurrency",
    "tasks.train",
    "sft.data",
    "eval.",
    "harnesses.heldout",
    "endpoint.key_variable",
    "endpoint.retries",
    "endpoint.seconds",
)
_TRAINING_ONLY = ("harnesses.train", "schedule.", "rollout.group_size", "loss.", "optimizer.", "train.", "sft.")


class RunRecord(NamedTuple):
    command: str  # Such as train or eval.
    settings: Settings
    fingerprints: Mapping[str, str]
    trained_under: Sequence[str] = ()  # Harnesses, of this run and of those that it starts from.


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in str(path):
            raise UserError(f"The workdir {path} must be a local or mounted folder.")
        self.path = user_path(path).resolve()
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.results = self.path / "results.jsonl"
        self.episodes = self.path / "episodes"
        self.evaluations = self.path / "eval"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.model = self.path / "model"  # The config and tokenizer, so that an export needs nothing else.

    @classmethod
    def holding_a_run(cls, path: str) -> "Workdir | None":
        """A model's folder has a config.json too, but without our version in it."""
        config = user_path(path) / "config.json"
        record = read_json(config) if config.is_file() else None
        return cls(path) if isinstance(record, dict) and "format_version" in record else None

    def episodes_of(self, step: int) -> Path:
        return self.episodes / f"step_{step:06d}.jsonl"

    def evaluation_of(self, step: int) -> Path:
        return self.evaluations / f"step_{step:06d}"

    def kept_steps(self) -> list[int]:
        """Orbax gives a checkpoint its plain number only once it is complete."""
        return sorted(int(path.name) for path in self.checkpoints.glob("*") if path.name.isdigit())

    def kept_step(self, step: int | None) -> int:
        """`step` if it has a checkpoint, and for None the last that has."""
        self.read_record()
        if not (kept := self.kept_steps()):
            raise UserError(f"{self.path} has no checkpoint.")
        if step is not None and step not in kept:
            raise UserError(f"Step {step} is not kept. {self.path} has steps {', '.join(map(str, kept))}.")
        return kept[-1] if step is None else step

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """The kernel holds the lock for this process, so a killed run never leaves a stale one."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            ours = [self.metrics, self.results, self.checkpoints, self.model, self.episodes, self.evaluations]
            if not self.config.exists() and (foreign := [path.name for path in ours if path.exists()]):
                raise UserError(f"{self.path} is no run's workdir, yet holds {foreign[0]}. Choose another --workdir.")
            file = (self.path / ".lock").open("a")
        except OSError as error:
            raise UserError(f"Cannot use the workdir {self.path}: {error.strerror}.") from error
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UserError(f"Another run is using {self.path}. Stop it, or choose another --workdir.") from error
            yield

    def read_record(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise UserError(f"{self.path} is not a workdir: it has no config.json.")
        record = read_json(self.config)
        check_version(record, FORMAT_VERSION, str(self.config))
        return record

    def write_record(self, run: RunRecord) -> None:
        earlier = self.read_record()["fingerprints"] if self.config.exists() and self._has_progress() else {}
        record = {
            "format_version": FORMAT_VERSION,
            "command": run.command,
            "config": dataclasses.asdict(run.settings),
            "fingerprints": earlier | dict(run.fingerprints),  # Results under an agent left out this time stay.
            "trained_under": run.trained_under,
        }
        write_whole(self.config, [json.dumps(record, indent=2), "\n"])

    def check_same_run(self, run: RunRecord) -> None:
        """Refuses, by name, each change that would make this a different run from the one stored."""
        if not self.config.exists():
            return
        record = self.read_record()
        if record["command"] != run.command:
            raise UserError(f"{self.path} belongs to `hs-jax {record['command']}`. Choose another --workdir.")
        if not self._has_progress():
            return  # As after a first try with a wrong config.
        free = _NEVER_MATTER + (_TRAINING_ONLY if run.command in ("eval", "serve") else ())
        # A key that the stored run did not know yet stood at its default.
        before = flatten(dataclasses.asdict(Settings())) | flatten(record["config"])
        changes = [
            f"  {key} was {before[key]!r} and is now {value!r}"
            for key, value in flatten(dataclasses.asdict(run.settings)).items()
            if value != before[key] and not key.startswith(free)
        ]
        changes += [
            f"  what {key} names is not what it was"
            for key, digest in run.fingerprints.items()
            if record["fingerprints"].get(key, digest) != digest
        ]
        if changes:
            advice = "Restore these to resume, or choose another --workdir."
            raise UserError("\n".join([f"{self.path} holds a different run:", *changes, advice]))

    def forget_after(self, step: int) -> None:
        """Later steps are run again. At step 0 the config may be another, so its evaluation goes too."""
        for path in (*self.episodes.glob("step_*.jsonl"), *self.evaluations.glob("step_*")):
            number = path.stem.removeprefix("step_")
            if number.isdigit() and (int(number) > step or step == 0):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _has_progress(self) -> bool:
        graded = any(row["reward"] is not None for _, row in whole_lines(self.results))
        served = not self.results.exists() and any(whole_lines(self.episodes / "episodes.jsonl"))
        return graded or served or any(whole_lines(self.metrics)) or bool(self.kept_steps())
