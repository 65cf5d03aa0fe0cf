"""Reads text, JSON and JSON Lines as people save them: any BOM, UTF-16, CRLF, blank lines."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from hs_jax.errors import UserError

# UTF-32 comes first: its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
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
    return user_path(os.environ.get("HS_JAX_CACHE") or default).resolve()


def shipped_folder(name: str) -> Path:
    """A wheel holds it inside the package; a checkout, beside it."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def read_text(path: Readable) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not valid UTF-8. Save the file as UTF-8.") from error


def read_json(path: Path) -> Any:
    return _parse(read_text(path), path, first_line=1)


def read_jsonl(path: Readable) -> Iterator[tuple[int, Any]]:
    """Yields each value with its line number, counted from 1."""
    text = read_text(path)
    if _ARRAY_OF_OBJECTS.match(text):  # Rows are often saved as one array. Its items then count as lines.
        yield from enumerate(_parse(text, path, first_line=1), start=1)
        return
    # Not splitlines(): U+2028 and its kin may stand unescaped inside a JSON string.
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.lstrip("\ufeff").strip():  # Joined files have marks in the middle.
            yield number, _parse(line, path, first_line=number)


def _parse(text: str, path: Readable, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{path}, {where}: not valid JSON ({error.msg}).") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, line {first_line}: JSON is nested too deeply or too large.") from error
