"""Loads a user's own code, named in the config as `path/to/file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import itertools
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from hs_jax.core.errors import UserError, did_you_mean
from hs_jax.core.files.text import read_text, user_path
from hs_jax.core.seeds import derive_seed

_TEXTS: dict[str, str] = {}  # Of each file that has been run.
_IMPORTED: set[str] = set()  # The files of modules that were named as plugins, and are not ours.
_MODULES: dict[str, ModuleType] = {}  # Of those that ran to their end.


def load_plugin(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise UserError(f"{reference!r} is not a plugin reference. Write FILE.py:NAME or MODULE:NAME.")
    module = _load_module(source)
    if not hasattr(module, name):
        raise UserError(f"{source} does not define {name}.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def call_plugin(reference: str, *arguments: Any, needs: Sequence[str] = ()) -> Any:
    """What the plugin returns for `arguments`, which must have the attributes in `needs`."""
    plugin = load_plugin(reference)
    try:
        made = plugin(*arguments)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Calling {reference} failed: {describe_failure(error)}") from error
    if missing := [name for name in needs if not hasattr(made, name)]:
        raise UserError(f"What {reference} returns has no {missing[0]}. See docs/extending.md.")
    return made


def source_digest(reference: str) -> str:
    """Of the file that a loaded plugin was read from. Empty for a module."""
    source = reference.rpartition(":")[0]
    text = _TEXTS.get(str(user_path(source).resolve())) if source.endswith(".py") else None
    return hashlib.sha256(text.encode()).hexdigest()[:16] if text else ""


def forget_edited_files() -> None:
    """Between runs only: an edit must not reach a run that is under way."""
    for path in [path for path in _MODULES if not Path(path).is_file() or read_text(Path(path)) != _TEXTS[path]]:
        del _MODULES[path]


def users_statement(error: BaseException) -> traceback.FrameSummary | None:
    """The innermost statement of a user's file that `error` passed through."""
    return next(filter(_is_the_users, reversed(traceback.extract_tb(error.__traceback__))), None)


def describe_failure(error: BaseException) -> str:
    statement = users_statement(error)
    where = f" ({statement.filename}, line {statement.lineno})" if statement else ""
    return f"{type(error).__name__}: {error!s:.2000}{where}"


def users_traceback(error: BaseException) -> str:
    """From the first statement of a user's file on, since the frames that led there are ours. All if there is none."""
    frames = traceback.extract_tb(error.__traceback__)
    if not any(map(_is_the_users, frames)):
        return str(error) if isinstance(error, UserError) else "".join(traceback.format_exception(error))
    theirs = list(itertools.dropwhile(lambda frame: not _is_the_users(frame), frames))
    return f"{describe_failure(error)}\n{''.join(traceback.format_list(theirs))}"


def _is_the_users(frame: traceback.FrameSummary) -> bool:
    return frame.filename in _TEXTS or frame.filename in _IMPORTED


def _load_module(source: str) -> ModuleType:
    try:
        if source.endswith(".py"):
            return _load_file(user_path(source).resolve())
        module = importlib.import_module(source)
        if source.partition(".")[0] != "hs_jax":
            _IMPORTED.add(getattr(module, "__file__", None) or source)
        return module
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Cannot load {source}: {describe_failure(error)}") from error


def _load_file(path: Path) -> ModuleType:
    if str(path) in _MODULES:
        return _MODULES[str(path)]
    spec = importlib.util.spec_from_file_location(f"hs_jax_plugin_{derive_seed(str(path)):x}", path)
    if not path.is_file() or spec is None:
        raise UserError(f"{path} does not exist.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # Dataclasses and pickle look their module up by name.
    if str(path.parent) not in sys.path:  # Last, so that a file beside it can be imported and shadows nothing.
        sys.path.append(str(path.parent))
    text = _TEXTS[str(path)] = read_text(path)  # Python itself reads no UTF-16.
    exec(compile(text, path, "exec"), vars(module))
    _MODULES[str(path)] = module
    return module
