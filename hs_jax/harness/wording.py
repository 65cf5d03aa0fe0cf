"""All that a harness says lives in template files, which a user's own folder can replace one by one."""

import functools
import hashlib
import tomllib
from pathlib import Path
from typing import Any

import jinja2

from hs_jax.errors import UserError, did_you_mean
from hs_jax.textfiles import read_text, user_path

_BUILT_IN = Path(__file__).with_name("templates")
_PACKS = ("terse",)  # Folders of replacements that ship with the package.


class Wording:
    def __init__(self, folder: str) -> None:
        files = {path.name: path for path in _BUILT_IN.iterdir() if path.is_file()}
        if folder:
            files |= _replacements(_BUILT_IN / folder if folder in _PACKS else user_path(folder), files)
        self._files = files
        texts = [(name, read_text(files[name])) for name in sorted(files)]
        self.digest = hashlib.sha256(ascii(texts).encode()).hexdigest()
        environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True)
        self._templates = {}
        for path in files.values():
            try:
                if path.suffix == ".jinja":
                    self._templates[path.stem] = environment.from_string(read_text(path))
                else:
                    self.tools: dict[str, Any] = tomllib.loads(read_text(path))
            except (jinja2.TemplateSyntaxError, tomllib.TOMLDecodeError) as error:
                raise UserError(f"harnesses.wording: {path}: {error}") from error

    def say(self, template: str, /, **values: Any) -> str:
        try:
            return self._templates[template].render(**values)
        except (jinja2.TemplateError, TypeError, ArithmeticError) as error:
            raise UserError(f"harnesses.wording: {self._files[f'{template}.jinja']}: {error}.") from error


@functools.cache
def load_wording(folder: str = "") -> Wording:
    return Wording(folder)


def _replacements(folder: Path, built_in: dict[str, Path]) -> dict[str, Path]:
    if not folder.is_dir():
        raise UserError(f"harnesses.wording: {folder} is neither a folder nor one of: {', '.join(_PACKS)}.")
    found = {path.name: path for path in folder.glob("[!.]*") if path.suffix in (".jinja", ".toml")}
    for name in found.keys() - built_in.keys():
        raise UserError(f"harnesses.wording: {found[name]} replaces no template.{did_you_mean(name, built_in)}")
    return found
