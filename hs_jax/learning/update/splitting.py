"""Decides which paths share a row, and how long each micro-batch's rows are. It sees lengths, never tokens.

This is bin packing in which items overlap. A row starts with the longest path that is left, and then takes
whichever path that fits shares the most with it, the longest first.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

_LAUNCH_COST = 128  # Of one more micro-batch, in tokens.

PerPath = Int[np.ndarray, "paths"]
MicroBatch = tuple[int, list[list[int]]]  # The length of its rows, and the paths of each.


class Forest(NamedTuple):
    """Paths in sorted order."""

    tokens: PerPath
    targets: PerPath
    shared: PerPath  # Tokens in common with the path before.

    def shared_with(self, path: int) -> PerPath:
        """Two sorted sequences have in common the least of what the neighbours between them have."""
        before = np.minimum.accumulate(self.shared[path:0:-1])[::-1]
        return np.concatenate([before, [self.tokens[path]], np.minimum.accumulate(self.shared[path + 1 :])])

    def tree_tokens(self, paths: Sequence[int]) -> int:
        """What these, in order, take in one row."""
        shared = (self.shared[a + 1 : b + 1].min() for a, b in itertools.pairwise(paths))
        return int(self.tokens[list(paths)].sum() - sum(shared))


def split_forest(forest: Forest, buckets: Sequence[int], rows_per_batch: int) -> list[MicroBatch]:
    """The longest rows waste the least, but the last may be almost empty. So the last two are open to change."""
    plain = _fill(forest, itertools.repeat(buckets[-1]), rows_per_batch) or []
    start = [buckets[-1]] * (len(plain) - 2)
    ends = (end for count in (1, 2, 3) for end in itertools.combinations_with_replacement(buckets, count))
    # The short rows choose first, before the paths that fit them are used up to fill gaps.
    plans = sorted(([*end, *start] for end in ends), key=_cost)
    needed = sum(forest.tree_tokens(row) for _, rows in plain for row in rows) / rows_per_batch
    for plan in plans:
        if _cost(plan) >= _cost([capacity for capacity, _ in plain]):
            break
        if sum(plan) >= needed and plan[-1] >= forest.tokens.max() and (found := _fill(forest, plan, rows_per_batch)):
            return found[::-1]
    return plain


def _cost(capacities: Sequence[int]) -> int:
    return sum(capacities) + _LAUNCH_COST * len(capacities)


def _fill(forest: Forest, capacities: Iterable[int], rows_per_batch: int) -> list[MicroBatch] | None:
    """None if some path finds no room."""
    left, micro_batches = np.ones(len(forest.tokens), bool), []
    for capacity in capacities:
        rows = [_take_row(forest, left, capacity) for _ in range(rows_per_batch)]
        micro_batches += [(capacity, rows)] if rows[0] else []
        if not left.any():
            return micro_batches
    return None


def _take_row(forest: Forest, left: Bool[np.ndarray, "paths"], capacity: int) -> list[int]:
    """Strikes the row's paths from `left`."""
    row, overlap, free_tokens, free_targets = [], np.zeros_like(forest.tokens), capacity, capacity
    while (fits := left & (forest.tokens - overlap <= free_tokens) & (forest.targets <= free_targets)).any():
        path = int(np.argmax(np.where(fits, overlap * (capacity + 1) + forest.tokens, -1)))
        free_tokens -= forest.tokens[path] - overlap[path]
        free_targets -= forest.targets[path]
        overlap, left[path] = np.maximum(overlap, forest.shared_with(path)), False
        row.append(path)
    return sorted(row)
