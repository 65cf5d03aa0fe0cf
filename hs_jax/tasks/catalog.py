"""From a list of suite specs to tasks, keyed `suite/id` because ids repeat between splits."""

import dataclasses
import functools
import hashlib
import json

from hs_jax.errors import UserError
from hs_jax.plugins import call_plugin, load_plugin
from hs_jax.protocols import Grader, Suite, Task
from hs_jax.settings import TaskSettings, split_list
from hs_jax.tasks.builtin.suite import BuiltinSuite
from hs_jax.tasks.checker import CheckerGrader
from hs_jax.tasks.clawgym_folder import ENTRY, ClawGymFolder, task_folders
from hs_jax.tasks.clawgym_jsonl import ClawGymJsonl
from hs_jax.tasks.reply_hash import reply_hash
from hs_jax.textfiles import copy_of, user_path


class Catalog:
    def __init__(self, specs: str, settings: TaskSettings) -> None:
        self._grader = _grader_named(settings.grader) if settings.grader else None
        self.entries: dict[str, tuple[Suite, str]] = {}
        self.images: set[str] = set()  # Those that the tasks name. `fingerprint` fills it in.
        for spec in split_list(specs):
            found = [(suite, task_id) for suite in _open_suites(spec, settings) for task_id in suite.ids()]
            if not found:
                raise UserError(f"{spec} holds no tasks. docs/tasks.md describes the formats.")
            for suite, task_id in found:
                if (key := f"{suite.name}/{task_id}") in self.entries:
                    raise UserError(f"{specs} names the task {key} twice. Give the suites different names.")
                self.entries[key] = suite, task_id

    def load(self, key: str) -> Task:
        suite, task_id = self.entries[key]
        task = suite.load(task_id)
        return dataclasses.replace(task, grader=self._grader) if self._grader else task

    def fingerprint(self) -> str:
        """Loads every task, so a broken one is found now, and digests what they hold."""
        digest, self.images = hashlib.sha256(), set()
        for key in self.entries:
            task = self.load(key)
            command = task.grader.command if isinstance(task.grader, CheckerGrader) else ""
            digest.update(ascii((key, task.prompt, command, json.dumps(dict(task.metadata), default=_kind))).encode())
            if task.image:
                self.images.add(task.image)
                digest.update(ascii(task.image).encode())
            for file in (*task.files, *task.grader_files):
                digest.update(ascii((file.path, file.executable, len(file.content))).encode() + file.content)
        return digest.hexdigest()


@functools.lru_cache(maxsize=8)
def open_catalog(specs: str, settings: TaskSettings) -> Catalog:
    """Cached, since every episode looks its task up."""
    return Catalog(specs, settings)


def _open_suites(spec: str, settings: TaskSettings) -> list[Suite]:
    """`spec` is a path, `clawgym:path`, `builtin:split`, or `FILE.py:NAME[:argument]`."""
    kind, colon, rest = spec.partition(":")
    if not colon or user_path(spec).exists():
        return _open_clawgym(spec, settings)
    if kind == "builtin":
        return [BuiltinSuite(rest, settings)]
    if kind == "clawgym":
        return _open_clawgym(rest, settings)
    if "." not in kind:
        raise UserError(f"{spec}: no suite is named {kind}. Write a path, builtin:train or FILE.py:NAME.")
    name, _, argument = rest.partition(":")
    return [call_plugin(f"{kind}:{name}", copy_of(argument), needs=("name", "ids", "load"))]


def _open_clawgym(location: str, settings: TaskSettings) -> list[Suite]:
    path = user_path(location).resolve()
    if not path.exists():
        raise UserError(f"The tasks at {location} do not exist.")
    if path.is_file():
        return [ClawGymFolder(path.parent, settings) if path.name == ENTRY else ClawGymJsonl(path, settings)]
    if (path / ENTRY).is_file() or task_folders(path):
        return [ClawGymFolder(path, settings)]
    if splits := [str(split) for split in sorted(path.iterdir()) if split.is_dir() and task_folders(split)]:
        # Not opened together: that would quietly train on the evaluation split.
        raise UserError(f"{location} holds splits, not tasks. Name one or more of them: {','.join(splits)}")
    return []


def _kind(value: object) -> str:
    """Stands for metadata that is not JSON, whose repr could differ from process to process."""
    return type(value).__name__


def _grader_named(name: str) -> Grader:
    if name == "reply_hash":
        return reply_hash
    if ":" not in name:
        raise UserError(f"tasks.grader: {name} is unknown. Write reply_hash or FILE.py:NAME.")
    return load_plugin(name)
