"""Perturbations of what the prompt shows of the tools.

New names are made of the shown ones, so they tell the model as much as those did: T2 stays opaque, and a task that
mentions a tool of its own still leads to it.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from random import Random

from hs_jax.acting.harness.dispatch import EnclosedTool
from hs_jax.acting.harness.tools.commands import Bash, CodeInterpreter
from hs_jax.acting.harness.tools.editor import FileEditor
from hs_jax.core.errors import UserError
from hs_jax.core.protocols import ShownTool

Tools = tuple[ShownTool, ...]
Spelling = Callable[[list[str]], str]

SHELL, EDITOR, PYTHON = Bash.spec.name, FileEditor.spec.name, CodeInterpreter.spec.name

_NAMESPACES = ("host", "ops", "kit", "env", "local", "core", "desk", "svc")
_QUALIFIERS = ("arg", "given", "in", "opt", "the", "with")
_ENVELOPES = ("input", "request", "params", "payload", "options")
_SYNONYMS = (
    ("execute", "run", "evaluate", "launch", "invoke"),
    ("bash", "shell", "terminal", "console"),
    ("file", "document", "doc"),
    ("editor", "manage", "handler"),
    ("code", "program", "script"),
    ("interpreter", "runner", "runtime"),
    ("web", "online", "internet"),
    ("fetch", "retrieve", "download"),
    ("path", "location", "place"),
    ("content", "body", "data"),
)
_STYLES: tuple[Spelling, ...] = (
    "_".join,
    "-".join,
    lambda words: words[0] + "".join(map(str.capitalize, words[1:])),
    lambda words: "".join(map(str.capitalize, words)),
)
_LONGEST_NAME = 60  # Vendors' APIs take 64 characters.
_DEFINITIONS = ("$defs", "definitions")
_NAMING_KEYWORDS = {"allOf", "anyOf", "oneOf", "not", "if", "dependentRequired", "dependentSchemas", "$ref"}


def renamed(tools: Tools, random: Random) -> Tools:
    names = _new_names([tool.spec.name for tool in tools], _convention(_NAMESPACES, random), random)
    shown = [replace(tool, spec=replace(tool.spec, name=names[tool.spec.name])) for tool in tools]
    return tuple(random.sample(shown, len(shown)))


def schemas(tools: Tools, random: Random) -> Tools:
    envelope, spell = random.choice(_ENVELOPES), _convention(_QUALIFIERS, random)
    return tuple(_enclosed(tool, envelope, spell, random) if tool.canonical_parameters else tool for tool in tools)


def shell_only(tools: Tools, random: Random) -> Tools:
    if SHELL not in map(plain_name, tools):
        raise UserError(f"+shell-only needs the tool {SHELL}, which tools.builtin or harnesses.components leaves out.")
    return tuple(tool for tool in tools if plain_name(tool) not in (EDITOR, PYTHON))


def plain_name(shown: ShownTool) -> str:
    """Empty for a distractor."""
    return shown.tool.spec.name if shown.tool else ""


def _enclosed(tool: ShownTool, envelope: str, spell: Spelling, random: Random) -> EnclosedTool:
    schema = tool.spec.parameters
    properties = schema.get("properties", {})
    names = {name: name for name in (*tool.canonical_parameters, *properties, *schema.get("required", []))}
    if _NAMING_KEYWORDS.isdisjoint(schema):  # Their rules would still speak of the old names.
        names = _new_names(names, spell, random)
    inner = schema | {
        "properties": {names[name]: value for name, value in properties.items()},
        "required": [names[name] for name in schema.get("required", [])],
    }
    # A reference counts from the root, so what it points at stays there.
    outer = {key: inner[key] for key in _DEFINITIONS if key in inner}
    enclosed = {key: value for key, value in inner.items() if key not in outer}
    outer |= {"type": "object", "properties": {envelope: enclosed}, "required": [envelope]}
    canonical = {names[alias]: name for alias, name in tool.canonical_parameters.items()}
    return EnclosedTool(replace(tool.spec, parameters=outer), tool.tool, canonical, envelope, inner)


def _convention(prefixes: Sequence[str], random: Random) -> Spelling:
    prefix, style = random.choice(prefixes), random.choice(_STYLES)
    return lambda words: style([prefix, *words])


def _new_names(old: Iterable[str], spell: Spelling, random: Random) -> dict[str, str]:
    """Distinct from each other and from all the old ones."""
    names = dict.fromkeys(old, "")
    for name in names:
        words = [_synonym(word.lower(), random) for word in re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name) if word]
        new = stem = spell(words)[:_LONGEST_NAME]
        number = 1
        while new in names or new in names.values():
            new = f"{stem}{(number := number + 1)}"
        names[name] = new
    return names


def _synonym(word: str, random: Random) -> str:
    return random.choice([other for group in _SYNONYMS if word in group for other in group if other != word] or [word])
