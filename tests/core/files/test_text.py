import json
import os

import pytest

from hs_jax.core.errors import UserError
from hs_jax.core.files import text as textfiles
from hs_jax.core.files.text import files_under, read_json, read_rows

ROWS = [{"a": "\u00e9\u2028"}, {"a": [2]}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def rows_in(folder, data):
    (folder / "rows").write_bytes(data)
    return [(where.removeprefix(f"{folder}/rows, "), row) for where, row in read_rows(folder / "rows")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_rows_are_the_same_however_they_were_saved(tmp_path, encoding):
    forms = {
        "\r\n".join(LINES): ["line 1", "line 2"],
        "\r".join(LINES): ["line 1", "line 2"],
        f"\n{LINES[0]}\n \t\n\ufeff{LINES[1]}\n\n": ["line 2", "line 4"],
        f"\n{json.dumps(ROWS, indent=2)}": ["item 1", "item 2"],
    }
    for text, places in forms.items():
        assert rows_in(tmp_path, text.encode(encoding)) == list(zip(places, ROWS, strict=True))
    assert rows_in(tmp_path, "".encode(encoding)) == []


def test_half_a_character_is_replaced(tmp_path):
    assert rows_in(tmp_path, rb'{"a": "\ud83d \ud83d\ude00"}') == [("line 1", {"a": "\ufffd \U0001f600"})]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(b"{}\r\n" * 5000 + b'{"a": "\xe9"}', "line 5001: not valid UTF-8", id="windows-1252"),
        pytest.param(b'{}\n{\n"a": 1}', "line 2, column 2: not valid JSON.*one whole row", id="indented"),
        pytest.param(b"\n[{},\n{,}]", "line 3, column 2", id="array"),
        pytest.param(b"{}\n" + b"[" * 300 + b"]" * 300, "line 2.*200 levels", id="deep"),
        pytest.param(b"{}\n" + b"[" * 2_000_000, "line 2.*200 levels", id="bottomless"),
        pytest.param(b"{}\n" + b"1" * 5000, "line 2.*4,300 digits", id="number"),
    ],
)
def test_an_error_names_the_line(tmp_path, data, message):
    with pytest.raises(UserError, match=f"rows, {message}"):
        rows_in(tmp_path, data)


def test_a_huge_file_is_refused_without_being_read(tmp_path, monkeypatch):
    (path := tmp_path / "huge").write_text("[\n")
    os.truncate(path, 1 << 36)
    for read in (read_json, lambda path: list(read_rows(path))):
        with pytest.raises(UserError, match="huge is larger than 256 MB"):
            read(path)
    monkeypatch.setattr(textfiles, "MAX_BYTES", 1 << 20)
    with path.open("r+") as file:
        file.write("1")
    with pytest.raises(UserError, match="huge, line 2 is longer than 1 MB"):
        list(read_rows(path))


def test_a_name_that_is_not_utf_8_is_refused(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.txt")).touch()
    with pytest.raises(UserError, match=r"caf\\xe9\.txt' is not UTF-8"):
        files_under(tmp_path)
