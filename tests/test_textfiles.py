import json

import pytest

from hs_jax.textfiles import read_jsonl

ROWS = [{"a": "\u00e9"}, {"a": [2]}]


@pytest.mark.parametrize("text", ["\r\n".join(map(json.dumps, ROWS)), json.dumps(ROWS), json.dumps(ROWS, indent=2)])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_rows_may_be_lines_or_one_array(tmp_path, text, encoding):
    (tmp_path / "rows").write_bytes(text.encode(encoding))
    assert list(read_jsonl(tmp_path / "rows")) == list(enumerate(ROWS, start=1))
