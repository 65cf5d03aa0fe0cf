"""Tables for a terminal."""

from collections.abc import Sequence

_MOST_CHARACTERS = 60


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip() for name, *cells in rows]


def one_line(name: str) -> str:
    """A grader's name for a score may be a whole sentence."""
    name = " ".join(name.split())
    return name if len(name) <= _MOST_CHARACTERS else name[: _MOST_CHARACTERS - 3] + "..."
