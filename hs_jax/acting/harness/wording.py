"""All that a harness says lives in template files, which a user's own folder can replace one by one."""

import copy
import functools
import hashlib
from pathlib import Path
from typing import Any

import jinja2
import pydantic

from hs_jax.core.errors import UserError, did_you_mean, validated
from hs_jax.core.files.text import read_text, user_path
from hs_jax.core.files.toml_tables import MAX_BYTES, Table, read_toml

_BUILT_IN = Path(__file__).with_name("templates")
_PACKS = ("terse",)  # Folders of replacements that ship with the package.


class _Words(Table):
    names: list[str] = pydantic.Field(default=[])
    description: str = ""

    @pydantic.field_validator("names")
    @classmethod
    def _one_for_each_level(cls, names: list[str]) -> list[str]:
        if len(names) != 2:
            raise ValueError("give two names, for T1 and T2")
        return names


class _ToolWords(_Words):
    parameters: dict[str, _Words] = pydantic.Field(default={})


class _ToolsFile(Table):
    tools: dict[str, _ToolWords] = pydantic.Field(default={})
    distractors: dict[str, _ToolWords] = pydantic.Field(default={})


class Wording:
    def __init__(self, folder: str) -> None:
        files = {path.name: path for path in _BUILT_IN.iterdir() if path.is_file()}
        own = _replacements(_BUILT_IN / folder if folder in _PACKS else user_path(folder), files) if folder else {}
        self._files = files = files | own
        texts = {name: read_text(files[name], MAX_BYTES) for name in sorted(files)}
        self.digest = hashlib.sha256(ascii(list(texts.items())).encode()).hexdigest()
        self.tools = _read_tools(files["tools.toml"])
        environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True)
        self._facts = {"workspace": True, "tools": True, "user": False}
        # They are no part of the digest, which stored runs and models hold.
        variants = (path for path in (_BUILT_IN / "conversation").glob("*.jinja") if path.name not in own)
        self._variants = {path.stem: environment.from_string(read_text(path)) for path in variants}
        users = () if folder in _PACKS else own
        notices = (path for path in (_BUILT_IN / "own_syntax").glob("*.jinja") if path.name not in users)
        self._own_syntax = {path.stem: environment.from_string(read_text(path)) for path in notices}
        self._templates = {}
        for path in (path for path in files.values() if path.suffix == ".jinja"):
            try:
                self._templates[path.stem] = environment.from_string(texts[path.name])
            except jinja2.TemplateSyntaxError as error:
                raise UserError(f"harnesses.wording: {path}, line {error.lineno}: {error.message}") from error
            except (RecursionError, SyntaxError) as error:  # The second is Python's, on what Jinja has made.
                raise UserError(f"harnesses.wording: {path} is nested too deeply.") from error

    def for_task(self, workspace: bool, tools: bool, user: bool) -> "Wording":
        """The usual words speak of files and tools, and say that nobody answers. Other tasks get their variants."""
        suited = copy.copy(self)
        suited._facts = {"workspace": workspace, "tools": tools, "user": user}
        if suited._facts != self._facts:
            suited._templates = self._templates | self._variants
        return suited

    def for_own_syntax(self) -> "Wording":
        """Without our words about calls in Hermes form. The user's own words stay."""
        suited = copy.copy(self)
        suited._templates = self._templates | self._own_syntax
        return suited

    def say(self, template: str, /, **values: Any) -> str:
        try:
            return self._templates[template].render(**self._facts, **values)
        except Exception as error:  # A template can call any method.
            raise UserError(f"harnesses.wording: {self._files[f'{template}.jinja']}: {error}.") from error


@functools.cache
def load_wording(folder: str = "") -> Wording:
    return Wording(folder)


def _read_tools(path: Path) -> dict[str, Any]:
    tools = validated(_ToolsFile.model_validate, read_toml(path), f"harnesses.wording: {path}:")
    return tools.model_dump(exclude_unset=True)


def _replacements(folder: Path, built_in: dict[str, Path]) -> dict[str, Path]:
    if not folder.is_dir():
        raise UserError(f"harnesses.wording: {folder} is neither a folder nor one of: {', '.join(_PACKS)}.")
    endings = (".jinja", ".toml", ".jinja.txt", ".toml.txt")  # Notepad adds .txt, and Windows hides it.
    if not (found := {path.name: path for path in folder.glob("[!.]*") if path.name.lower().endswith(endings)}):
        raise UserError(f"harnesses.wording: {folder} holds no .jinja file and no tools.toml.")
    for name in found.keys() - built_in.keys():
        raise UserError(f"harnesses.wording: {found[name]} replaces no template.{did_you_mean(name, built_in)}")
    return found
