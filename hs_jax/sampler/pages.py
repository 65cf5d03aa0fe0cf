"""Bookkeeping for the paged KV cache: who holds which page, and which prefixes are still there.

A full page is named by a digest of all tokens up to its end, so sequences with a common prefix share its
pages, whether they are turns of one episode or rollouts of one group. A page that nobody holds stays
findable until its room is needed.
"""

import hashlib
import itertools
from collections import Counter, OrderedDict
from collections.abc import Sequence

import numpy as np

PAGE_TOKENS = 32
BLANK_PAGE = 0  # Pads page tables. It is never written, and read only under a mask.


def extend_names(names: list[bytes], tokens: Sequence[int]) -> None:
    """Appends the names of the full pages of `tokens` that `names` does not cover yet."""
    for start in range(len(names) * PAGE_TOKENS, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
        page = np.asarray(tokens[start : start + PAGE_TOKENS], np.int32).tobytes()
        names.append(hashlib.blake2b(b"".join([*names[-1:], page]), digest_size=16).digest())


class PagePool:
    def __init__(self, count: int) -> None:
        self._holders: Counter[int] = Counter()
        self._idle = OrderedDict.fromkeys(range(BLANK_PAGE + 1, count))  # The next to be reused is first.
        self._page_named: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}

    def cached(self, prefix: Sequence[bytes]) -> list[int]:
        """The pages of as much of `prefix` as is there."""
        return [self._page_named[name] for name in itertools.takewhile(self._page_named.__contains__, prefix)]

    def acquire(self, prefix: Sequence[bytes], total: int) -> tuple[list[int], int] | None:
        """`total` pages that begin with as much of `prefix` as is cached, and how many those are.

        None, with nothing changed, if there is no room.
        """
        cached = self.cached(prefix)
        if total - len(cached) > len(self._idle) - sum(page in self._idle for page in cached):
            return None
        for page in cached:
            self._idle.pop(page, None)
        pages = cached + [self._evict() for _ in range(total - len(cached))]
        self._holders.update(pages)
        return pages, len(cached)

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
        if name := self._name_of.pop(page, None):
            del self._page_named[name]
        return page
