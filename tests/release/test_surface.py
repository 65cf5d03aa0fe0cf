"""Pins the public surface. A line of surface.txt that goes missing is a broken program, somewhere."""

import argparse
import dataclasses
import enum
import inspect
import typing
import zlib
from pathlib import Path

import hs_jax
from hs_jax.acting.harness.external.definition import CanonicalNames, Definition, Packages
from hs_jax.acting.proxy.server import _ROUTES, MODELS_ROUTE, ROLE_HEADER
from hs_jax.acting.sglang.client import TOKEN_VARIABLE
from hs_jax.cli.main import _parser
from hs_jax.core.config import flatten
from hs_jax.core.design.perturbations import PERTURBATIONS, TRANSFER
from hs_jax.core.design.sets import SETS, parse_set, shipped_agents
from hs_jax.core.files.text import CACHE_VARIABLE, shipped_folder
from hs_jax.core.settings import Settings
from hs_jax.jobs.serving.run import REWARD_ROUTE
from hs_jax.jobs.training.hosts.cluster import _VARIABLES

PINNED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def parameters(name, function):
    """A line for each, so that adding an optional one changes no other line."""
    yield name + " (async)" * inspect.iscoroutinefunction(function)
    for place, parameter in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else place
        need = "required" if parameter.default is parameter.empty else "optional"
        yield f"{name} [{where}] {parameter.name}, {need}"


def members(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in kind)
        return
    if dataclasses.is_dataclass(kind):
        yield from parameters(name, kind)
    else:
        yield from [name, *(f"{name}.{attribute}" for attribute in inspect.get_annotations(kind))]
    for attribute, value in vars(kind).items():
        public = attribute in ("__call__", "__aenter__", "__aexit__") or not attribute.startswith("_")
        if public and isinstance(value, property):
            yield f"{name}.{attribute}"
        elif public and isinstance(value, classmethod):
            yield from parameters(f"{name}.{attribute}", getattr(kind, attribute))
        elif public and inspect.isfunction(value) and not dataclasses.is_dataclass(kind):
            yield from parameters(f"{name}.{attribute}", value)
    if issubclass(kind, Exception) and "__init__" in vars(kind):
        yield from parameters(name, kind)


def choices():
    for section in dataclasses.fields(Settings)[1:]:
        for key, kind in typing.get_type_hints(section.type).items():
            if typing.get_origin(kind) is typing.Literal:
                yield from (f"choice {section.name}.{key} = {choice}" for choice in typing.get_args(kind))


def commands(name, parser):
    yield name
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from commands(f"{name} {word}", inner)
        elif not isinstance(action, argparse._HelpAction):
            yield f"{name} {(action.option_strings or [action.metavar])[0]}" + ", required" * action.required


def surface():
    for name in hs_jax.__all__:
        value = getattr(hs_jax, name)
        yield from (members if inspect.isclass(value) else parameters)(f"hs_jax.{name}", value)
    yield from commands("hs-jax", _parser())
    # With its default, since a stored run that lacks a key is taken to have had that.
    yield from (f"key {key} = {value!r}" for key, value in flatten(hs_jax.default_config().to_dict()).items())
    yield from (f"config {path.stem}" for path in shipped_folder("configs").glob("*.py"))
    yield from (f"harness {name}" for name in shipped_agents())
    for name in [*SETS, "random18", "random18@1"]:  # Their order too, which a schedule draws from.
        yield f"harness {name} = {zlib.crc32(' '.join(parse_set(name)).encode()):08x}"
    yield from (f"perturbation {name}" for name in [*PERTURBATIONS, TRANSFER])
    yield from choices()
    for prefix, table in [("", Definition), ("install.", Packages), ("canonical.", CanonicalNames)]:
        yield from (f"agent key {prefix}{key}" for key in table.model_fields)
    yield from (f"route {path}" for path in [*_ROUTES, MODELS_ROUTE, REWARD_ROUTE])
    yield f"header {ROLE_HEADER}"
    yield from (f"variable {name}" for name in [CACHE_VARIABLE, TOKEN_VARIABLE, *_VARIABLES])


def test_nothing_public_is_gone_or_changed():
    assert sorted(PINNED - set(surface())) == []


def test_nothing_becomes_public_by_accident():
    assert sorted(set(surface()) - PINNED) == [], "If these are to work for ever, add them to surface.txt."
