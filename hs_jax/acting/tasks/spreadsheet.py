"""Reads a table of tasks as spreadsheets export it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from hs_jax.core.errors import UserError
from hs_jax.core.files.text import read_text

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20  # Lines. A title, or Excel's `sep=;`, may come before it.
_DECIMAL_COMMA = re.compile(r"-?[\d. ]*\d,(\d\d?|\d{4,}) ?%?")
_ROUNDED = re.compile(r"-?\d([.,]\d+)?E[+-]\d\d")


def read_table(path: Path, columns: Sequence[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields where each row starts, and its cells by their columns' names in lower case. None of `columns` is empty."""
    lines = io.StringIO(read_text(path)).readlines()
    start, separator, header = _find_header(lines, columns, path)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {start + reader.line_num + 1}"
        try:
            if (written := next(reader, None)) is None:
                return
        except csv.Error as error:
            raise UserError(f"{where}: not valid CSV ({error}). Check its quotes.") from error
        cells = [cell.strip() for cell in written]
        if not any(cells) or _as_names(cells) == header:  # Joined files repeat it.
            continue
        row = dict(zip(header, cells, strict=False))
        if any(cells[len(header) :]):
            raise UserError(f"{where} has more cells than the header. Put text that holds {separator!r} in quotes.")
        for name in columns:
            _check_cell(row.get(name, ""), separator, f"{where}: {name}")
        yield where, row


def column_names(path: Path, wanted: Sequence[str]) -> list[str]:
    """Those of the header that has most of `wanted`."""
    lines = io.StringIO(read_text(path)).readlines()
    header = _likeliest_header(lines, wanted)[2]
    if set(wanted).isdisjoint(header):  # For a message.
        return _as_names(re.split(f"[{_SEPARATORS}]", "".join(lines[:1])))
    return header


def _likeliest_header(lines: Sequence[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    readings = [
        (index, separator, _as_names(line.split(separator)))
        for index, line in enumerate(lines[:_HEADER_WITHIN] or [""])
        for separator in _SEPARATORS
    ]
    return max(readings, key=lambda reading: len(set(columns).intersection(reading[2])))


def _find_header(lines: Sequence[str], columns: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """Its index, the separator under which it names all of `columns`, and its names."""
    index, separator, header = _likeliest_header(lines, columns)
    if missing := [name for name in columns if name not in header]:
        raise UserError(
            f"{path}, line {index + 1} has no column {missing[0]}. A header must name {', '.join(columns)}."
        )
    if twice := [name for name in columns if header.count(name) > 1]:
        raise UserError(f"{path}, line {index + 1} has two columns named {twice[0]}. Rename one.")
    # Again by CSV's rules, since another column's name may hold the separator in quotes.
    return index, separator, _as_names(next(csv.reader([lines[index]], delimiter=separator, skipinitialspace=True)))


def _as_names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().strip('"').strip().lower() for cell in cells]


def _check_cell(cell: str, separator: str, where: str) -> None:
    """A number that a spreadsheet has rewritten would match no answer, and every episode would score 0."""
    if not cell:
        raise UserError(f"{where} is empty.")
    if separator != "," and _DECIMAL_COMMA.fullmatch(cell):
        raise UserError(f"{where} is {cell}. Write it with a decimal point, or if it is a list in brackets.")
    if _ROUNDED.fullmatch(cell):
        raise UserError(f"{where} is {cell}, as spreadsheets shorten a number. Write all its digits.")
