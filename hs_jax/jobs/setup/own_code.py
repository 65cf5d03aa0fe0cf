"""Checks, before any weights load, that a user's rewards, tools and users fit the tasks and the harnesses."""

import asyncio
import contextlib
import signal
import sys
import threading
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from pathlib import PurePath
from types import FrameType

from hs_jax.acting.harness.agent import WhiteBoxHarness
from hs_jax.acting.harness.factory import harness_for, make_harness
from hs_jax.acting.harness.preview import preview
from hs_jax.acting.harness.tools.catalog import WORKSPACE_TOOLS, built_in_names
from hs_jax.acting.plain.tools import FunctionTool
from hs_jax.acting.tasks.attempt import preview_attempt
from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.acting.tasks.check import TaskCheck, check_task
from hs_jax.acting.tasks.forms import FORMATS, split_spec
from hs_jax.acting.tasks.grader_limit import plain_reward
from hs_jax.acting.tasks.needs import BROWSER
from hs_jax.acting.tasks.table import Table
from hs_jax.acting.tasks.task_set import parse_task_set
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import user_path
from hs_jax.core.plugins import source_digest
from hs_jax.core.protocols import Harness
from hs_jax.core.settings import Settings, ToolSettings, split_list
from hs_jax.core.terminal import say, warn
from hs_jax.workdir.layout import SOURCE


def needs_sandbox(catalog: Catalog, tools: ToolSettings) -> bool:
    """As far as that is known beforehand. A grader that runs a command starts one too."""
    if not set(WORKSPACE_TOOLS).isdisjoint(built_in_names(tools, has_workspace=False)):
        return True
    for key in _of_each_kind(catalog, catalog.entries):
        with contextlib.suppress(UserError):  # Told of elsewhere.
            task = preview_attempt(catalog, key, tools).task
            if BROWSER in task.needs:
                return True
            if task.workspace or any(isinstance(t, FunctionTool) and t.parameters.has_sandbox for t in task.tools):
                return True
    return False


def check_own_code(catalog: Catalog, tasks: Sequence[str], harnesses: Sequence[str], settings: Settings) -> None:
    """It runs no task, and starts nothing."""
    for first, *others in catalog.by_set(tasks).values():
        attempt = preview_attempt(catalog, first, settings.tools)
        for name in harnesses:
            harness = harness_for(name, settings.harnesses, settings.tools, attempt.task, attempt.user)
            if isinstance(harness, WhiteBoxHarness):
                preview(harness)
        if plain_reward(attempt.task) or attempt.user or attempt.task.tools:
            for key in _of_each_kind(catalog, others):  # A row may lack a column.
                preview_attempt(catalog, key, settings.tools)


def harness_to_show(name: str, settings: Settings) -> Harness:
    """Around the first task of `tasks.train`, if that lies here. Nothing is downloaded."""
    for spec in split_list(settings.tasks.train)[:1]:
        try:
            kind, rest = split_spec(parse_task_set(spec).location)
            if kind in FORMATS and not user_path(rest).exists():
                raise UserError(f"{rest} is not on this machine.")
            catalog = Catalog(spec, settings.tasks)
            attempt = preview_attempt(catalog, next(iter(catalog.entries)), settings.tools)
            return harness_for(name, settings.harnesses, settings.tools, attempt.task, attempt.user)
        except UserError as error:
            say(f"This is what any task with a workspace is shown, and not one of tasks.train: {error}")
    return make_harness(name, settings.harnesses, settings.tools)


def try_own_code(catalog: Catalog, tasks: Sequence[str], settings: Settings) -> None:
    for key, result in trials(catalog, tasks, settings).items():
        if result.status == "grader_crashed" and result.reward is not None:
            warn(f"On an empty reply to {key} the reward fails, which would count as 0: {result.detail.strip()}")
        elif result.reward is None:
            raise UserError(f"{key} cannot be graded. {result.detail.strip()}")


def trials(catalog: Catalog, tasks: Iterable[str], settings: Settings) -> dict[str, TaskCheck]:
    """A plain reward is given an empty reply to the first task of its set, with that task's environment."""
    results = {}
    for first, *_ in catalog.by_set(tasks).values():
        if plain_reward(catalog.load(first)):
            results[first], sets_an_alarm = asyncio.run(_watched(check_task(catalog, first, settings)))
            if sets_an_alarm:
                raise UserError(
                    f"The reward of {first} calls signal.signal, which fails in the threads that episodes run in. "
                    "Switch its own timeout off, since tasks.grader_seconds limits it. For math-verify, pass "
                    "parsing_timeout=None to parse, and timeout_seconds=None to verify."
                )
    return results


def grader_sources(catalog: Catalog) -> dict[str, str]:
    """As fingerprints. An edit is no reason to refuse a resume, but a comparison must tell of it."""
    graders = {own.grader or catalog.settings.grader for own in catalog.sets.values()}
    return {SOURCE + PurePath(name).name: digest for name in sorted(graders) if (digest := source_digest(name))}


def _of_each_kind(catalog: Catalog, keys: Iterable[str]) -> Iterator[str]:
    """Of the rows of a table that have the same kinds of cells, one stands for all."""
    seen = set()
    for key in keys:
        suite, task_id = catalog.entries[key]
        kind = (suite.name, suite.kind_of(task_id)) if isinstance(suite, Table) else key
        if kind not in seen:
            seen.add(kind)
            yield key


async def _watched(check: Awaitable[TaskCheck]) -> tuple[TaskCheck, bool]:
    """Also whether it tried to handle a signal. Rewards often catch what that raises, and then always give 0."""
    tried, before = list[bool](), (sys.getprofile(), threading.getprofile())

    def watch(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code is signal.signal.__code__ and frame.f_locals.get("signalnum") == signal.SIGALRM:
            tried.append(True)

    sys.setprofile(watch)
    threading.setprofile(watch)
    try:
        return await check, bool(tried)
    finally:
        sys.setprofile(before[0])
        threading.setprofile(before[1])
