import json

import pytest

from hs_jax.core.errors import UserError
from hs_jax.core.settings import SftSettings
from hs_jax.jobs.training.examples import read_examples

CALLS, TOOLS = [{"function": {"name": "look", "arguments": {"path": "é"}}}], [{"name": "look"}]


def chat(quote=lambda value: value):
    messages = [{"role": "user", "content": "Look."}, {"role": "assistant", "tool_calls": quote(CALLS)}]
    return {"messages": quote(messages), "tools": quote(TOOLS)}


def test_chats_are_the_same_quoted_in_an_array_and_among_stray_files(tmp_path):
    (tmp_path / "clean").write_text(json.dumps(chat()))
    (tmp_path / "mes données.jsonl").write_text(json.dumps([chat(json.dumps)], indent=1), "utf-16", newline="\r\n")
    (tmp_path / "._mes données.jsonl").write_bytes(b"\0\5\xff")
    clean, used = (read_examples(SftSettings(data=str(path))) for path in (tmp_path / "clean", tmp_path))
    assert used.items == clean.items and used.items[0].messages[1].tool_calls[0].arguments == {"path": "é"}


def test_a_bad_chat_in_an_array_is_named_by_its_place(tmp_path):
    (tmp_path / "chats.json").write_text(json.dumps([chat(), {"conversations": []}], indent=1))
    with pytest.raises(UserError, match=r"chats\.json, item 2 is not a chat\. messages"):
        read_examples(SftSettings(data=str(tmp_path / "chats.json")))
