"""Which of the driver's files an episode reads."""

import importlib.util
import site
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from hs_jax.acting.harness.external.definition import files_of, load_definition
from hs_jax.acting.harness.external.install import folder_of
from hs_jax.acting.harness.tools.catalog import corpus_of
from hs_jax.acting.rollout.episode import Environment
from hs_jax.acting.sandbox.layout import parse_mounts
from hs_jax.acting.tasks.catalog import open_catalog
from hs_jax.acting.tasks.forms import FORMATS, GENERATED, split_spec
from hs_jax.acting.tasks.hub import locate
from hs_jax.acting.tasks.suite import TaskSuite
from hs_jax.core.design.sets import is_agent
from hs_jax.core.files.models import DESCRIPTION_FILES
from hs_jax.core.files.text import user_path
from hs_jax.core.settings import split_list

MAX_NEIGHBOUR_BYTES = 16 << 20


def environment_inputs(environment: Environment) -> Iterator[Path]:
    """Some may not exist."""
    if environment.model_folder:
        yield from (environment.model_folder / name for name in DESCRIPTION_FILES)
    catalog = open_catalog(environment.suites, environment.tasks)
    for spec, tasks in catalog.sets.items():
        yield from _suite_inputs(tasks.location, catalog.suites[spec])
        for reference in (tasks.grader, tasks.user, *tasks.tools):
            yield from _plugin_inputs(reference)
    lists = environment.tools.extra, environment.harnesses.components
    plugins = (
        environment.tasks.grader,
        environment.tasks.user,
        environment.rollout.chat,
        environment.sandbox.plugin,
        environment.harnesses.space,
    )
    for reference in (*plugins, *split_list(",".join(lists))):
        yield from _plugin_inputs(reference)
    if environment.sandbox.pod:
        yield user_path(environment.sandbox.pod)
    if environment.harnesses.wording:
        wording = user_path(environment.harnesses.wording)
        yield from (*wording.glob("*.jinja"), *wording.glob("*.toml"))
    if corpus_of(environment.tools):
        corpus = user_path(environment.tools.search)
        documents = (path for path in corpus.rglob("*") if path.suffix.lower() in (".txt", ".md"))
        yield from documents if corpus.is_dir() else [corpus]
    for source, target in parse_mounts(mounts := environment.sandbox.mounts):
        written = [item.removesuffix(f":{target}") for item in split_list(mounts) if item.endswith(f":{target}")]
        yield from map(user_path, [source, *written])  # They differ if it is a link.


def harness_inputs(name: str) -> Iterator[Path]:
    if is_agent(name):
        yield from files_of(name, Path())
        yield folder_of(load_definition(name).install)
    else:
        yield from _plugin_inputs(name)


def _suite_inputs(spec: str, suite: TaskSuite) -> Iterator[Path]:
    kind, rest = split_spec(spec)
    if kind in FORMATS:
        found, marks = locate(rest)
        yield from marks
        path = found if marks else user_path(rest)  # As written, for the links on the way.
        yield from (path / part.relative_to(found) if part.is_relative_to(found) else part for part in suite.inputs())
    elif kind not in GENERATED:
        name, _, argument = rest.partition(":")
        yield from _plugin_inputs(f"{kind}:{name}")
        if argument:
            yield user_path(argument)


def _plugin_inputs(reference: str) -> Iterator[Path]:
    """A module that pip installed is taken to be installed on every node."""
    source = reference.rpartition(":")[0]
    if source.endswith(".py"):
        yield from _with_neighbours(user_path(source))
    elif source and (top := source.partition(".")[0]) != "hs_jax" and (found := importlib.util.find_spec(top)):
        installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
        for path in map(Path, found.submodule_search_locations or [found.origin or ""]):
            if not any(map(path.is_relative_to, installed)):
                yield from [path] if found.submodule_search_locations else _with_neighbours(path)


def _with_neighbours(file: Path) -> Iterator[Path]:
    """Not the whole folder, which may hold runs and environments, nor hidden files, which may hold keys."""
    yield file
    for path in file.resolve().parent.glob("[!.]*"):
        try:
            if (path / "__init__.py").is_file() or (path.is_file() and path.stat().st_size <= MAX_NEIGHBOUR_BYTES):
                yield path
        except PermissionError:
            continue
