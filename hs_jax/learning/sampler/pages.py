"""Bookkeeping for the paged KV cache: who holds which page, and which prefixes are still there.

A full page is named by a digest of all tokens' keys up to its end, so sequences with a common prefix share its
pages, whether they are turns of one episode or rollouts of one group. A page that nobody holds stays
findable until its room is needed. So does the partly filled page that a sequence ends in, but it is never
shared: the first request to continue that sequence takes it over.
"""

import hashlib
import itertools
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

PAGE_TOKENS = 32
BLANK_PAGE = 0  # Pads page tables. It is never written, and read only under a mask.
_DIGEST_BYTES = 16


class Prefix(NamedTuple):
    """The start of a sequence that is in the cache."""

    pages: Sequence[int] = ()
    tokens: int = 0


def extend_names(names: list[bytes], tokens: Sequence[int]) -> None:
    """Appends the names of the full pages of `tokens` that `names` does not cover yet."""
    for end in range((len(names) + 1) * PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        names.append(hashlib.blake2b(partial_name(names, tokens, end), digest_size=_DIGEST_BYTES).digest())


def partial_name(names: Sequence[bytes], tokens: Sequence[int], end: int) -> bytes:
    """Of the page in which `tokens[:end]` ends. It is longer than any full page's name."""
    index = (end - 1) // PAGE_TOKENS
    before = names[index - 1] if index else bytes(_DIGEST_BYTES)
    return before + array("q", tokens[index * PAGE_TOKENS : end]).tobytes()


def name_at(names: Sequence[bytes], tokens: Sequence[int], end: int) -> bytes:
    """Of the page in which `tokens[:end]` ends, full or not."""
    return partial_name(names, tokens, end) if end % PAGE_TOKENS else names[end // PAGE_TOKENS - 1]


class PagePool:
    def __init__(self, count: int) -> None:
        self._holders: Counter[int] = Counter()
        self._idle = OrderedDict.fromkeys(range(BLANK_PAGE + 1, count))  # The next to be reused is first.
        self._page_named: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}

    def find(self, names: Sequence[bytes], tokens: Sequence[int]) -> Prefix:
        """As much of `tokens` as is there, but never the last, whose logits are needed."""
        most = len(tokens) - 1
        known = itertools.takewhile(self._page_named.__contains__, names[: most // PAGE_TOKENS])
        pages = [self._page_named[name] for name in known]
        start = len(pages) * PAGE_TOKENS
        for end in range(min(start + PAGE_TOKENS - 1, most), start, -1):
            if page := self._page_named.get(partial_name(names, tokens, end)):
                return Prefix([*pages, page], end)
        return Prefix(pages, start)

    def named(self, name: bytes) -> int:
        """BLANK_PAGE if none is."""
        return self._page_named.get(name, BLANK_PAGE)

    def has_room(self, prefix: Prefix, total: int) -> bool:
        return total - len(prefix.pages) <= len(self._idle) - sum(page in self._idle for page in prefix.pages)

    def acquire(self, prefix: Prefix, total: int) -> list[int] | None:
        """`total` pages that begin with those of `prefix`. None, with nothing changed, if there is no room."""
        if not self.has_room(prefix, total):
            return None
        for page in prefix.pages:
            self._idle.pop(page, None)
        if prefix.tokens % PAGE_TOKENS:
            self._forget(prefix.pages[-1])
        pages = [*prefix.pages, *(self._evict() for _ in range(total - len(prefix.pages)))]
        self._holders.update(pages)
        return pages

    def name(self, page: int, name: bytes) -> None:
        if name not in self._page_named:
            self._page_named[name], self._name_of[page] = page, name

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # The end of a sequence goes before the prefix that it depends on.
            self._holders[page] -= 1
            if self._holders[page] == 0:
                self._idle[page] = None
                self._idle.move_to_end(page, last=page in self._name_of)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        self._forget(page)
        return page

    def _forget(self, page: int) -> None:
        if name := self._name_of.pop(page, None):
            del self._page_named[name]
