"""A local stand-in for the web: documents ranked by SQLite's BM25."""

import functools
import hashlib
import re
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pydantic

from hs_jax.core.errors import UserError, validated
from hs_jax.core.files.text import files_under, read_rows, read_text, user_path


class Document(NamedTuple):
    title: str
    url: str
    text: str


class _Row(pydantic.BaseModel):
    text: str
    title: str | int | None = None
    url: str | int | None = None


class Corpus:
    """`path` is a folder of .txt and .md files, or a JSONL file of `text` with optional `title` and `url`."""

    def __init__(self, path: Path) -> None:
        self._documents: dict[str, Document] = {}
        for where, document in _read_folder(path) if path.is_dir() else _read_rows(path):
            if document.url in self._documents:
                raise UserError(f"tools.search: {where}: an earlier document has the url {document.url}.")
            self._documents[document.url] = document
        if not self._documents:
            raise UserError(f"tools.search: {path} holds no documents.")
        self.digest = hashlib.sha256(ascii(list(self._documents.values())).encode()).hexdigest()
        self._lock = threading.Lock()
        self._index = sqlite3.connect(":memory:", check_same_thread=False)
        self._index.execute("CREATE VIRTUAL TABLE pages USING fts5(title, url UNINDEXED, text, tokenize=porter)")
        self._index.executemany("INSERT INTO pages VALUES (?, ?, ?)", self._documents.values())

    def search(self, query: str, count: int) -> list[Document]:
        """The best matches, each with an excerpt as its text."""
        # Quoted, so that nothing in a query is read as FTS5 syntax.
        terms = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)[:32]) or '""'
        select = "SELECT title, url, snippet(pages, 2, '', '', '...', 48) FROM pages(?) ORDER BY rank LIMIT ?"
        with self._lock:
            return [Document(*row) for row in self._index.execute(select, (terms, count))]

    def get(self, url: str) -> Document | None:
        return self._documents.get(url)


@functools.cache
def open_corpus(path: str) -> Corpus:
    return Corpus(user_path(path))


def _read_folder(folder: Path) -> Iterator[tuple[str, Document]]:
    for path in files_under(folder):
        inside = path.relative_to(folder)
        hidden = any(part.startswith(".") for part in inside.parts)
        if not hidden and path.is_file() and path.suffix.lower() in (".txt", ".md"):
            yield str(path), Document(path.stem, f"corpus://{inside}", read_text(path))


def _read_rows(path: Path) -> Iterator[tuple[str, Document]]:
    for index, (where, value) in enumerate(read_rows(path)):
        row = validated(_Row.model_validate, value, f"tools.search: {where} is not a document.")
        yield where, Document(str(row.title or ""), str(row.url or f"corpus://{index}"), row.text)
