"""Finds the user's files, and reads text, JSON and JSON Lines as people save them. See `docs/tasks.md`."""

import io
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn, Protocol

import pydantic_core

from hs_jax.core.errors import UserError

CACHE_VARIABLE = "HS_JAX_CACHE"
MAX_BYTES = 256 << 20  # Of a file that is read whole, and of one line of JSON Lines.
LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_STRAY = re.compile(
    r"\._.*|\.DS_Store|__MACOSX|Thumbs\.db|desktop\.ini|.*:Zone\.Identifier|\.ipynb_checkpoints|__pycache__"
)
_COPIES: dict[str, str] = {}  # How a path begins, and how that of its copy does.


class Readable(Protocol):
    """A local file, or an object in a bucket."""

    def read_bytes(self) -> bytes: ...


def user_path(text: str | os.PathLike[str]) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, it leaves an unknown user's name as it is."""
    return Path(os.path.expanduser(copy_of(os.fspath(text))))  # noqa: PTH111


def read_from_copies(root: Path, home: str) -> None:
    """For a worker on another machine: from now on the user's absolute paths lead to their copies under `root`."""
    _COPIES.update({"/": f"{root}/", "~/": f"{root}{home}/"})


def copy_of(text: str) -> str:
    """`text` itself, unless it is the path of something that this worker has a copy of."""
    copies = (start + text.removeprefix(prefix) for prefix, start in _COPIES.items() if text.startswith(prefix))
    return next(filter(os.path.exists, copies), text)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hs_jax")
    return user_path(os.environ.get(CACHE_VARIABLE) or default).resolve()


def shipped_folder(name: str) -> Path:
    """A wheel holds it inside the package; a checkout, beside it."""
    package = Path(__file__).parents[2]
    return package / name if (package / name).is_dir() else package.parent / name


def files_under(folder: Path, empty_folders: bool = False) -> list[Path]:
    """In order, without what file managers, archivers and Python leave behind. Links are listed, not followed."""
    found = []
    for parent, folders, names in os.walk(folder, onerror=raise_unreadable):
        folders[:] = itertools.filterfalse(_STRAY.fullmatch, folders)
        links = (name for name in folders if Path(parent, name).is_symlink())
        found += [Path(parent, name) for name in (*names, *links) if not _STRAY.fullmatch(name)]
        if empty_folders and not folders and all(map(_STRAY.fullmatch, names)):
            found.append(Path(parent))
    for path in found:
        if LONE_SURROGATE.search(str(path.relative_to(folder))):  # As from a ZIP file that was made on Windows.
            raise UserError(f"The name of {os.fsencode(path)!r} is not UTF-8. Rename it.")
    return sorted(found)


def is_stray(path: Path) -> bool:
    return bool(_STRAY.fullmatch(path.name))


def raise_unreadable(error: OSError) -> NoReturn:
    raise UserError(f"Cannot read {error.filename or 'a file'}: {error.strerror or error}.") from error


def read_text(path: Readable, max_bytes: int = MAX_BYTES) -> str:
    _check_size(path, max_bytes)
    return "".join(_lines(path))


def read_json(path: Readable) -> Any:
    return _parse(read_text(path), path)


def read_rows(path: Readable) -> Iterator[tuple[str, Any]]:
    """A user's rows, as JSON Lines or as one array. Yields each with where it stands, for messages."""
    lines = itertools.dropwhile(lambda numbered: numbered[1].isspace(), enumerate(_lines(path), start=1))
    start, first = next(lines, (1, ""))
    if first.lstrip().startswith("["):
        _check_size(path, MAX_BYTES)
        rows = _parse("".join([first, *(line for _, line in lines)]), path, start)
        yield from ((f"{path}, item {item}", row) for item, row in enumerate(rows, start=1))
    else:
        advice = " Each line must hold one whole row."
        for number, line in itertools.chain([(start, first)], lines):
            if line.strip():
                yield f"{path}, line {number}", _parse(line.rstrip(), path, number, advice)


def parse_json(text: str) -> Any:
    """Raises `ValueError`, also past 200 levels, so that what it returns can be walked by recursion.

    Half a surrogate pair, which JavaScript leaves where it cuts a text, becomes U+FFFD.
    """
    try:
        return pydantic_core.from_json(text)
    except ValueError:
        try:
            rewritten = json.dumps(json.loads(text), ensure_ascii=False)
        except RecursionError as error:
            raise ValueError("it is nested too deeply") from error
        return pydantic_core.from_json(LONE_SURROGATE.sub("\ufffd", rewritten))


def _check_size(path: Readable, max_bytes: int) -> None:
    if isinstance(path, Path) and os.path.isfile(path) and path.stat().st_size > max_bytes:  # noqa: PTH113
        raise UserError(f"{path} is larger than {max_bytes >> 20} MB, the most that such a file may have.")


def _lines(path: Readable) -> Iterator[str]:
    """One at a time, so that a huge file of the wrong kind is refused at its first."""
    number = 1
    try:
        raw: Any = path.open("rb", buffering=0) if isinstance(path, Path) else io.BytesIO(path.read_bytes())
        with io.BufferedReader(raw) as data, io.TextIOWrapper(data, json.detect_encoding(data.peek(4))) as text:
            while line := text.readline(MAX_BYTES + 1):
                if len(line) > MAX_BYTES:
                    raise UserError(f"{path}, line {number} is longer than {MAX_BYTES >> 20} MB.")
                yield line.lstrip("\ufeff")  # Joined files have marks in the middle.
                number += 1
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start)
        raise UserError(f"{path}, line {number}: not valid {error.encoding.upper()}. Save it as UTF-8 text.") from error


def _parse(text: str, path: Readable, first_line: int = 1, advice: str = "") -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        where = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{path}, {where}: not valid JSON ({error.msg}).{advice}") from error
    except ValueError as error:
        raise UserError(f"{path}, line {first_line}: JSON may have 200 levels, and numbers 4,300 digits.") from error
