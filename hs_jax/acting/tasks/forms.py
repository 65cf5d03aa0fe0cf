"""Finds out in which form the tasks at a location are, and opens them."""

import dataclasses
from pathlib import Path

from hs_jax.acting.plain.rewards import is_plain
from hs_jax.acting.tasks.builtin.suite import BuiltinSuite
from hs_jax.acting.tasks.clawgym_folder import ENTRY, ClawGymFolder, task_folders
from hs_jax.acting.tasks.clawgym_jsonl import ClawGymJsonl
from hs_jax.acting.tasks.harbor.suite import CONFIG, HarborSuite
from hs_jax.acting.tasks.hub import locate
from hs_jax.acting.tasks.spreadsheet import column_names
from hs_jax.acting.tasks.suite import PluginSuite, TaskSuite
from hs_jax.acting.tasks.suites.claw_eval import ClawEval
from hs_jax.acting.tasks.suites.clawgym_bench import ClawGymBench
from hs_jax.acting.tasks.suites.jobbench import JobBench
from hs_jax.acting.tasks.suites.officeqa import OfficeQA
from hs_jax.acting.tasks.suites.pinchbench import PinchBench
from hs_jax.acting.tasks.table import PARQUET, SPREADSHEETS, Table
from hs_jax.acting.tasks.task_set import TaskSet
from hs_jax.acting.tasks.web import pages
from hs_jax.acting.tasks.web.miniwob import MiniWob
from hs_jax.acting.tasks.web.pages import Pages
from hs_jax.core.errors import UserError, did_you_mean
from hs_jax.core.files.text import copy_of, read_rows, user_path
from hs_jax.core.plugins import call_plugin
from hs_jax.core.protocols import Grader
from hs_jax.core.settings import TaskSettings

# In the order in which a bare path is tried.
_BENCHMARKS: dict[str, type[ClawGymBench | ClawEval | OfficeQA | PinchBench | JobBench | HarborSuite | Pages]] = {
    "clawgym-bench": ClawGymBench,
    "claw-eval": ClawEval,
    "officeqa": OfficeQA,
    "pinchbench": PinchBench,
    "jobbench": JobBench,
    "harbor": HarborSuite,
    "pages": Pages,
}
FORMATS = ("", "table", "clawgym", *_BENCHMARKS)  # Those that lie at a path. The empty one is detected.
GENERATED = ("builtin", "miniwob")  # These need none of the user's files.
_WORKSPACE_FIELDS = {"input_files", "hook_code", "origin_template", "sandbox_image"}


def split_spec(spec: str) -> tuple[str, str]:
    """One of `FORMATS` and a location; or one of `GENERATED` or a plugin's file, and the rest."""
    kind, colon, rest = spec.partition(":")
    return (kind, rest) if colon and not user_path(spec).exists() else ("", spec)


def open_suite(tasks: TaskSet, settings: TaskSettings, grader: Grader | None) -> TaskSuite:
    """`grader` is the one that replaces the tasks' own."""
    settings = dataclasses.replace(settings, grader=tasks.grader or settings.grader)
    kind, rest = split_spec(tasks.location)
    if kind in FORMATS:
        path = _only_file(locate(rest)[0], rest)
        if kind == "table" or (not kind and path.is_file() and (tasks.prompt or _is_table(path, grader))):
            return Table(path, grader, tasks.prompt, has_user=bool(tasks.user or settings.user))
    if tasks.prompt:
        raise UserError(f"@prompt= names a column, and {tasks.location} is no JSONL, CSV or Parquet file.")
    if kind == "builtin":
        return BuiltinSuite(rest, settings)
    if kind == "miniwob":
        return MiniWob(rest)
    if kind in FORMATS:
        is_clawgym = kind == "clawgym" or (path.is_dir() and task_folders(path))
        detected = (benchmark for benchmark in _BENCHMARKS.values() if not is_clawgym and benchmark.is_at(path))
        benchmark = _BENCHMARKS.get(kind) or next(detected, None)
        return benchmark(path, settings) if benchmark else _open_clawgym(path, rest, settings)
    if "." not in kind:
        hint = did_you_mean(kind, [*GENERATED, *FORMATS])
        raise UserError(
            f"{tasks.location}: no suite is named {kind}.{hint} Write a path, builtin:train or FILE.py:NAME."
        )
    name, _, argument = rest.partition(":")
    return PluginSuite(call_plugin(f"{kind}:{name}", copy_of(argument), needs=("name", "ids", "load")), settings)


def _data_files(folder: Path) -> list[Path]:
    patterns = ("[!.]*.jsonl", "[!.]*.csv", "[!.]*.parquet", "[!.]*/[!.]*.parquet")
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])


def _only_file(path: Path, location: str) -> Path:
    """A data set on the Hub may be one file."""
    if not path.is_dir() or user_path(location).exists() or task_folders(path):
        return path
    files = _data_files(path)
    return files[0] if len(files) == 1 and not any(kind.is_at(path) for kind in _BENCHMARKS.values()) else path


def _is_table(path: Path, grader: Grader | None) -> bool:
    """Rows that would fit both forms are ClawGym's if their grader expects a sandbox."""
    by_name, suffix = grader is not None and is_plain(grader), path.suffix.lower()
    if suffix in SPREADSHEETS:
        is_officeqa = path.name.startswith("officeqa") or (not by_name and "uid" in column_names(path, ["uid"]))
        return not is_officeqa
    if suffix in (*PARQUET, ".py") or path.name in (ENTRY, CONFIG, pages.CONFIG) or ClawGymBench.is_at(path):
        return suffix in PARQUET
    all_have_text, columns = True, set[str]()
    for _, row in read_rows(path):
        if not isinstance(row, dict) or not _WORKSPACE_FIELDS.isdisjoint(row):
            return False
        all_have_text &= isinstance(row.get("prompt"), str)
        columns.update(row)
    return not (grader and all_have_text) or is_plain(grader, columns)


def _open_clawgym(path: Path, location: str, settings: TaskSettings) -> TaskSuite:
    if path.suffix == ".py" and path.is_file():
        raise UserError(f"Name the suite in {location} too, as in {location}:MySuite.")
    if path.is_file():
        return ClawGymFolder(path.parent, settings) if path.name == ENTRY else ClawGymJsonl(path, settings)
    if (path / ENTRY).is_file() or task_folders(path):
        return ClawGymFolder(path, settings)
    folders = (split for split in sorted(path.iterdir()) if split.is_dir() and task_folders(split))
    if splits := [*folders, *_data_files(path)]:
        # Not opened together: that would quietly train on the evaluation split.
        raise UserError(f"{location} holds splits, not tasks. Name one or more of them: {','.join(map(str, splits))}")
    return ClawGymFolder(path, settings)
