"""From a list of suite specs to tasks, keyed `suite/id` because ids repeat between splits."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from hs_jax.acting.sandbox.factory import with_task_image
from hs_jax.acting.tasks import needs
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.builtin.suite import BuiltinSuite
from hs_jax.acting.tasks.checker import CheckerGrader
from hs_jax.acting.tasks.clawgym_folder import ENTRY, ClawGymFolder, task_folders
from hs_jax.acting.tasks.clawgym_jsonl import ClawGymJsonl
from hs_jax.acting.tasks.grader_limit import with_grader_time_limit
from hs_jax.acting.tasks.hub import locate
from hs_jax.acting.tasks.reply_hash import reply_hash
from hs_jax.acting.tasks.suite import PluginSuite, TaskSuite
from hs_jax.acting.tasks.suites.claw_eval import ClawEval
from hs_jax.acting.tasks.suites.clawgym_bench import ClawGymBench
from hs_jax.acting.tasks.suites.jobbench import JobBench
from hs_jax.acting.tasks.suites.officeqa import OfficeQA
from hs_jax.acting.tasks.suites.pinchbench import PinchBench
from hs_jax.core.errors import UserError, did_you_mean
from hs_jax.core.files.formats import LOADS_MORE
from hs_jax.core.files.text import copy_of, raise_unreadable, user_path
from hs_jax.core.plugins import call_plugin, load_plugin
from hs_jax.core.protocols import File, Grader, Task
from hs_jax.core.settings import SandboxSettings, TaskSettings, split_list
from hs_jax.core.terminal import warn

# In the order in which a bare path is tried.
_BENCHMARKS: dict[str, type[ClawGymBench | ClawEval | OfficeQA | PinchBench | JobBench]] = {
    "clawgym-bench": ClawGymBench,
    "claw-eval": ClawEval,
    "officeqa": OfficeQA,
    "pinchbench": PinchBench,
    "jobbench": JobBench,
}
FORMATS = ("", "clawgym", *_BENCHMARKS)  # Those that lie at a path. The empty one is detected.
_ONLY_FOR_GRADERS = (needs.JUDGE, needs.JUDGE_IMAGES, needs.DOCUMENTS, needs.YAML, needs.PYTEST)


class Catalog:
    def __init__(self, specs: str, settings: TaskSettings) -> None:
        self._grader = _grader_named(settings.grader) if settings.grader else None
        self._grader_seconds = settings.grader_seconds
        self.entries: dict[str, tuple[TaskSuite, str]] = {}
        if "," in specs and os.path.exists(user_path(specs)):  # noqa: PTH110
            raise UserError(f"{specs} has a comma in its path, and commas separate specs. Rename it.")
        try:
            self.suites = {spec: _open_suite(spec, settings) for spec in split_list(specs)}
        except OSError as error:
            raise_unreadable(error)
        # What the tasks name, need, are about and hold. `fingerprint` fills these in.
        self.images: set[str] = set()
        self.needs: dict[str, tuple[str, ...]] = {}
        self.categories: dict[str, str] = {}
        self.digests: dict[str, str] = {}
        for spec in split_list(specs):
            if not (ids := (suite := self.suites[spec]).ids()):
                raise UserError(f"{spec} holds no tasks. docs/tasks.md describes the formats.")
            if unread := suite.unread:
                named = ", ".join(map(str, unread[:3])) + f" and {len(unread) - 3} more" * (len(unread) > 3)
                warn(f"Not read, as neither a task nor a part of one: {named}. docs/tasks.md describes the formats.")
            for task_id in ids:
                if (key := f"{suite.name}/{task_id}") in self.entries:
                    raise UserError(f"{specs} names the task {key} twice. Give the suites different names.")
                self.entries[key] = suite, task_id

    def load(self, key: str, backstage: Backstage | None = None) -> Task:
        """A benchmark's task needs its episode's `backstage` to be run, but not to be looked at."""
        suite, task_id = self.entries[key]
        try:
            task = suite.load(task_id, backstage or Backstage(SandboxSettings()))
        except OSError as error:
            raise_unreadable(error)
        if not self._grader:
            return task
        left = tuple(need for need in task.needs if need not in _ONLY_FOR_GRADERS)
        return with_grader_time_limit(dataclasses.replace(task, grader=self._grader, needs=left), self._grader_seconds)

    def sandbox_for(self, key: str, task: Task, settings: SandboxSettings) -> SandboxSettings:
        suite, _ = self.entries[key]
        if suite.mounts:
            settings = dataclasses.replace(settings, mounts=",".join([settings.mounts, *suite.mounts]))
        return with_task_image(settings, task.image)

    def fingerprint(self) -> str:
        """Loads every task, so a broken one is found now, and digests what they hold.

        Stored runs hold the result, so it covers just what the first release loaded. `digests` covers all.
        """
        digest, self.images = hashlib.sha256(), set()
        for key, (suite, task_id) in self.entries.items():
            task = self.load(key)
            self.needs[key], self.categories[key] = task.needs, str(task.metadata.get("category") or "")
            if task.image:
                self.images.add(task.image)
            if (files := suite.first_files(task_id, task)) is not None:
                digest.update(b"".join(_contents(key, task, files)))
            whole = [*_contents(key, task, (*task.files, *task.grader_files)), b"%a" % float(task.max_seconds)]
            held = [(file.path, file.content) for file in (*task.files, *task.grader_files)]
            as_before = files is not None and held == [(file.path, file.content) for file in files]
            self.digests[key] = hashlib.sha256(b"".join(whole)).hexdigest()[:16] + LOADS_MORE * (not as_before)
        return digest.hexdigest()


@functools.lru_cache(maxsize=8)
def open_catalog(specs: str, settings: TaskSettings) -> Catalog:
    """Cached, since every episode looks its task up."""
    return Catalog(specs, settings)


def split_spec(spec: str) -> tuple[str, str]:
    """One of `FORMATS` and a location; or `builtin` or a plugin's file, and the rest."""
    kind, colon, rest = spec.partition(":")
    return (kind, rest) if colon and not user_path(spec).exists() else ("", spec)


def _open_suite(spec: str, settings: TaskSettings) -> TaskSuite:
    kind, rest = split_spec(spec)
    if kind == "builtin":
        return BuiltinSuite(rest, settings)
    if kind in FORMATS:
        path, _ = locate(rest)
        is_clawgym = kind == "clawgym" or (path.is_dir() and task_folders(path))
        detected = (benchmark for benchmark in _BENCHMARKS.values() if not is_clawgym and benchmark.is_at(path))
        benchmark = _BENCHMARKS.get(kind) or next(detected, None)
        return benchmark(path, settings) if benchmark else _open_clawgym(path, rest, settings)
    if "." not in kind:
        hint = did_you_mean(kind, ["builtin", *FORMATS])
        raise UserError(f"{spec}: no suite is named {kind}.{hint} Write a path, builtin:train or FILE.py:NAME.")
    name, _, argument = rest.partition(":")
    return PluginSuite(call_plugin(f"{kind}:{name}", copy_of(argument), needs=("name", "ids", "load")), settings)


def _open_clawgym(path: Path, location: str, settings: TaskSettings) -> TaskSuite:
    if path.suffix == ".py" and path.is_file():
        raise UserError(f"Name the suite in {location} too, as in {location}:MySuite.")
    if path.is_file():
        return ClawGymFolder(path.parent, settings) if path.name == ENTRY else ClawGymJsonl(path, settings)
    if (path / ENTRY).is_file() or task_folders(path):
        return ClawGymFolder(path, settings)
    files = sorted(path.glob("[!.]*.jsonl"))
    if len(files) == 1 and not user_path(location).exists():  # A data set that is one file.
        return ClawGymJsonl(files[0], settings)
    if splits := [*(split for split in sorted(path.iterdir()) if split.is_dir() and task_folders(split)), *files]:
        # Not opened together: that would quietly train on the evaluation split.
        raise UserError(f"{location} holds splits, not tasks. Name one or more of them: {','.join(map(str, splits))}")
    return ClawGymFolder(path, settings)


def _contents(key: str, task: Task, files: Sequence[File]) -> Iterator[bytes]:
    command = task.grader.command if isinstance(task.grader, CheckerGrader) else ""
    yield ascii((key, task.prompt, command, json.dumps(dict(task.metadata), default=_kind))).encode()
    yield from (ascii(part).encode() for part in (task.image, *task.follow_ups) if part)
    for file in files:
        yield from (ascii((file.path, file.executable, len(file.content))).encode(), file.content)


def _kind(value: object) -> str:
    """Stands for metadata that is not JSON, whose repr could differ from process to process."""
    return type(value).__name__


def _grader_named(name: str) -> Grader:
    if name == "reply_hash":
        return reply_hash
    if ":" not in name:
        raise UserError(f"tasks.grader: {name} is unknown. Write reply_hash or FILE.py:NAME.")
    return load_plugin(name)
