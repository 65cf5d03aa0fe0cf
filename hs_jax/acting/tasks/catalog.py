"""From a list of suite specs to tasks, keyed `suite/id` because ids repeat between splits."""

import dataclasses
import functools
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from hs_jax.acting.sandbox.factory import with_task_image
from hs_jax.acting.tasks import needs
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.checker import CheckerGrader
from hs_jax.acting.tasks.forms import open_suite
from hs_jax.acting.tasks.grader_limit import plain_reward, with_grader_time_limit
from hs_jax.acting.tasks.reply_hash import reply_hash
from hs_jax.acting.tasks.suite import TaskSuite
from hs_jax.acting.tasks.task_set import TaskSet, parse_task_set
from hs_jax.acting.tasks.users import PLAYED_BY_THE_JUDGE
from hs_jax.core.errors import UserError, first_few
from hs_jax.core.files.formats import LOADS_MORE
from hs_jax.core.files.text import raise_unreadable, user_path
from hs_jax.core.plugins import load_plugin
from hs_jax.core.protocols import File, Grader, Task
from hs_jax.core.settings import SandboxSettings, TaskSettings, split_list
from hs_jax.core.terminal import warn

_ONLY_FOR_GRADERS = (needs.JUDGE, needs.JUDGE_IMAGES, needs.DOCUMENTS, needs.YAML, needs.PYTEST)


class Catalog:
    def __init__(self, specs: str, settings: TaskSettings) -> None:
        self.settings = settings
        self.entries: dict[str, tuple[TaskSuite, str]] = {}
        if "," in specs and os.path.exists(user_path(specs)):  # noqa: PTH110
            raise UserError(f"{specs} has a comma in its path, and commas separate specs. Rename it.")
        self.sets = {spec: parse_task_set(spec) for spec in split_list(specs)}
        self._graders = {spec: _grader_named(own.grader or settings.grader) for spec, own in self.sets.items()}
        self._spec_of: dict[str, str] = {}
        try:
            self.suites = {spec: open_suite(own, settings, self._graders[spec]) for spec, own in self.sets.items()}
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
                named = first_few(unread)
                warn(f"Not read, as neither a task nor a part of one: {named}. docs/tasks.md describes the formats.")
            for task_id in ids:
                if (key := f"{suite.name}/{task_id}") in self.entries:
                    raise UserError(f"{specs} names the task {key} twice. Give the suites different names.")
                self.entries[key], self._spec_of[key] = (suite, task_id), spec

    @property
    def has_own_images(self) -> bool:
        return any(suite.has_own_images for suite in self.suites.values())

    @property
    def uses_sandbox_image(self) -> bool:
        return not all(suite.has_own_images for suite in self.suites.values())

    def asks_for_network(self, key: str) -> bool:
        suite, task_id = self.entries[key]
        return suite.asks_for_network(task_id)

    def set_of(self, key: str) -> TaskSet:
        return self.sets[self._spec_of[key]]

    def by_set(self, keys: Iterable[str]) -> dict[TaskSet, list[str]]:
        found = defaultdict(list)
        for key in keys:
            found[self.set_of(key)].append(key)
        return found

    def load(self, key: str, backstage: Backstage | None = None) -> Task:
        """A benchmark's task needs its episode's `backstage` to be run, but not to be looked at."""
        suite, task_id = self.entries[key]
        try:
            task = suite.load(task_id, backstage or Backstage(SandboxSettings()))
        except OSError as error:
            raise_unreadable(error)
        if grader := self._graders[self._spec_of[key]]:
            left = tuple(need for need in task.needs if need not in _ONLY_FOR_GRADERS)
            task = dataclasses.replace(task, grader=grader, needs=left)
            task = with_grader_time_limit(task, self.settings.grader_seconds)
        if (self.set_of(key).user or self.settings.user) == PLAYED_BY_THE_JUDGE:
            task = dataclasses.replace(task, needs=(*task.needs, needs.JUDGE))
        return task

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
        if any(options := [own.options for own in self.sets.values()]):
            digest.update(ascii(options).encode())
        for key, (suite, task_id) in self.entries.items():
            task = self.load(key)
            self.needs[key], self.categories[key] = task.needs, str(task.metadata.get("category") or "")
            if not plain_reward(task) and (later := suite.later_metadata(task_id)):
                task = dataclasses.replace(task, metadata={k: v for k, v in task.metadata.items() if k not in later})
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


def _contents(key: str, task: Task, files: Sequence[File]) -> Iterator[bytes]:
    command = task.grader.command if isinstance(task.grader, CheckerGrader) else ""
    yield ascii((key, task.prompt, command, json.dumps(dict(task.metadata), default=_kind))).encode()
    yield from (ascii(part).encode() for part in (task.image, *task.follow_ups, *task.history) if part)
    yield from (image.name.encode() for message in task.history for image in message.images)
    for file in files:
        yield from (ascii((file.path, file.executable, len(file.content))).encode(), file.content)


def _kind(value: object) -> str:
    """Stands for metadata that is not JSON, whose repr could differ from process to process."""
    return type(value).__name__


def _grader_named(name: str) -> Grader | None:
    if not name:
        return None
    if name == "reply_hash":
        return reply_hash
    if ":" not in name:
        raise UserError(f"tasks.grader: {name} is unknown. Write reply_hash or FILE.py:NAME.")
    if re.search(r":\w+\s*,", name):
        raise UserError(f"tasks.grader: {name} names several. Write one function that returns a dict of their scores.")
    if isinstance(grader := load_plugin(name), type) or not callable(grader):
        raise UserError(f"tasks.grader: {name} must be a function.")
    return grader
