"""A bounded sample of a stream of episodes, in which rare kinds stay visible."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

Entry = dict[str, Any]  # Its "packed" is nearly all of its size.


class _Kept(NamedTuple):
    rank: int
    entry: Entry


class Sample:
    """Keeps the episodes of lowest rank in each stratum. When it is full, the largest stratum gives one up."""

    def __init__(self, most_entries: int, most_bytes: int) -> None:
        self.offered = 0
        self._entries_left, self._bytes_left = most_entries, most_bytes
        self._largest_entry = most_bytes // 4  # One episode must not push out all the others.
        self._strata: dict[Hashable, list[_Kept]] = defaultdict(list)
        self._given_up: dict[Hashable, int] = {}  # The lowest rank, so that most entries need never be made.

    def offer(self, stratum: Hashable, rank: int, make_entry: Callable[[], Entry]) -> None:
        self.offered += 1
        if rank >= self._given_up.get(stratum, rank + 1):
            return
        if len((entry := make_entry())["packed"]) > self._largest_entry:
            return
        bisect.insort(self._strata[stratum], _Kept(rank, entry), key=lambda kept: kept.rank)
        self._account(entry, -1)
        while self._entries_left < 0 or self._bytes_left < 0:
            largest = max(self._strata, key=self._fullness)
            self._given_up[largest], dropped = self._strata[largest].pop()
            self._account(dropped, +1)

    @property
    def entries(self) -> list[Entry]:
        return [kept.entry for stratum in self._strata.values() for kept in stratum]

    def _account(self, entry: Entry, sign: int) -> None:
        self._entries_left += sign
        self._bytes_left += sign * len(entry["packed"])

    def _fullness(self, stratum: Hashable) -> tuple[int, int]:
        kept = self._strata[stratum]
        return len(kept), kept[-1].rank if kept else 0
