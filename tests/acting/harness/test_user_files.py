"""Definitions, wordings and corpora as people save them."""

import json

import pytest

from hs_jax.acting.harness.external.definition import load_definition
from hs_jax.acting.harness.tools.corpus import Corpus
from hs_jax.acting.harness.wording import Wording
from hs_jax.core.errors import UserError
from tests.support.suites import write_files

FILES = {
    "agent.toml": 'command = ["é"]\nstdin = """\none\ntwo"""\n',
    "words/system_0.jinja": "Sois\nbref é.\n",
    "words/tools.toml": '[tools.execute_bash]\ndescription = "é"\n',
    "pages/thé vert.txt": "Green\ntea é.\n",
    "pages.jsonl": '{"text": "é"}\n{"text": "b", "title": 1984}\n',
}
STRAYS = ["._system_0.jinja", ".DS_Store", "__MACOSX/a.txt", ".git/a.txt", ".ipynb_checkpoints/a.md", "Thumbs.db"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_went_through_windows_and_a_mac_are_the_same(tmp_path, encoding):
    def digests(folder):
        read = load_definition(str(folder / "agent.toml")), Wording(str(folder / "words"))
        return [each.digest for each in (*read, Corpus(folder / "pages"), Corpus(folder / "pages.jsonl"))]

    used = {name: text.replace("\n", "\r\n").encode(encoding) for name, text in FILES.items()}
    used |= {f"{folder}/{name}": b"\0\5\xff" for folder in ("words", "pages") for name in STRAYS}
    assert digests(write_files(tmp_path / "mes fichiers é", used)) == digests(write_files(tmp_path / "clean", FILES))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("system_0.jinja.txt", "", "Did you mean system_0.jinja"),
        ("notes.txt", "", "holds no .jinja file"),
        ("system_0.jinja", "One\n{% if %}", "system_0.jinja, line 2"),
        pytest.param("system_0.jinja", "{{" + "(" * 5000, "system_0.jinja is nested too deeply", id="deep"),
        ("tools.toml", "tools = 1", "tools.toml: tools: Input should be"),
        ("tools.toml", "tools.web_fetch.descripton = 'a'", "tools.web_fetch: .*Did you mean description"),
    ],
)
def test_a_wording_that_would_be_ignored_or_crash_is_refused(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        Wording(str(write_files(tmp_path, {name: text})))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extend = "pi"', "Did you mean extends"),
        ('command = ["x"]\ninstall.nmp = []', "install: .*Did you mean npm"),
        ('command = ["x"]\nstdin = "C:\\Users"', "not valid TOML.*line 2"),
        pytest.param("command = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 2_000_000, "larger than 1 MB", id="huge"),
    ],
)
def test_a_broken_definition_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=f"a.toml.*{message}"):
        load_definition(str(write_files(tmp_path, {"a.toml": text}) / "a.toml"))


def test_a_corpus_may_hold_half_a_character(tmp_path):
    corpus = Corpus(write_files(tmp_path, {"c": json.dumps({"text": "tea \ud83d"})}) / "c")
    assert [hit.text for hit in corpus.search("tea", 1)] == ["tea \ufffd"]


@pytest.mark.parametrize("row", ['{"text": "b", "url": "a"}', '{"text": "b", "title": NaN}', '{"body": "b"}'])
def test_a_bad_document_is_named_by_its_line(tmp_path, row):
    with pytest.raises(UserError, match="c, line 2"):
        Corpus(write_files(tmp_path, {"c": f'{{"text": "a", "url": "a"}}\n{row}'}) / "c")
