"""Packs paths into tree rows, so that a shared prefix is computed once.

Sorted token sequences are their own prefix tree in depth-first order: each adds what it does not share with
the one before. A row takes a run of them, and the next row repeats the trunk. A path is never divided, so
each target lands in exactly one row.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from hs_jax.learn.paths import Path, join_targets
from hs_jax.learn.rows import Rows, blank_targets

ALIGNMENT = 256
_BUCKETS = 5
_LAUNCH_COST = 128  # Of one more micro-batch, in tokens.


class Packed(NamedTuple):
    micro_batches: list[Rows]
    flat_tokens: int  # What the paths would take apart.
    tree_tokens: int


def bucket_sizes(row_tokens: int) -> list[int]:
    """The few row lengths that are ever compiled, ascending. A row holds as many targets as tokens."""
    return sorted({math.ceil(row_tokens / 2**halvings / ALIGNMENT) * ALIGNMENT for halvings in range(_BUCKETS)})


def pack(paths: Sequence[Path], buckets: Sequence[int], rows_per_batch: int) -> Packed:
    """Micro-batches of `rows_per_batch` rows of one length, so that every device has the same load."""
    paths = sorted(paths, key=lambda path: path.tokens.astype(">u4").tobytes())
    if (longest := max((len(path.tokens) for path in paths), default=0)) > buckets[-1]:
        raise ValueError(f"A path of {longest} tokens does not fit in a row of {buckets[-1]}.")
    shared = [0, *(_common_prefix(a.tokens, b.tokens) for a, b in itertools.pairwise(paths))]

    micro_batches, tree_tokens = [], 0
    for capacity, runs in _cheapest_split(paths, shared, buckets, rows_per_batch):
        rows = [_row(paths[run], [0, *shared[run][1:]], capacity) for run in runs]
        rows += [_row([], [], capacity)] * (rows_per_batch - len(rows))
        micro_batches.append(jax.tree.map(lambda *columns: np.stack(columns), *rows))
        tree_tokens += sum(sum(len(path.tokens) for path in paths[run]) - sum(shared[run][1:]) for run in runs)
    return Packed(micro_batches, sum(len(path.tokens) for path in paths), tree_tokens)


def _cheapest_split(
    paths: Sequence[Path], shared: Sequence[int], buckets: Sequence[int], rows_per_batch: int
) -> Iterator[tuple[int, list[slice]]]:
    """The row length and the runs of each micro-batch, with the fewest tokens in all, padding included.

    Short rows waste less on padding and more on repeated trunks. Worked out backwards from the last path.
    """
    cost, first = {len(paths): 0}, {}
    for start in reversed(range(len(paths))):
        for capacity in buckets:
            if runs := list(itertools.islice(_runs(paths, shared, start, capacity), rows_per_batch)):
                total = capacity + _LAUNCH_COST + cost[runs[-1].stop]
                if total < cost.get(start, math.inf):
                    cost[start], first[start] = total, (capacity, runs)
    start = 0
    while start < len(paths):
        yield first[start]
        start = first[start][1][-1].stop


def _common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _runs(paths: Sequence[Path], shared: Sequence[int], start: int, capacity: int) -> Iterator[slice]:
    """Runs of paths that each fill a row, up to the first path that is too long for one."""
    while start < len(paths) and len(paths[start].tokens) <= capacity:
        end, tokens, targets = start, shared[start], 0
        while end < len(paths):
            tokens += len(paths[end].tokens) - shared[end]
            targets += len(paths[end].targets.token)
            if max(tokens, targets) > capacity:
                break
            end += 1
        yield slice(start, end)
        start = end


def _row(paths: Sequence[Path], shared: Sequence[int], capacity: int) -> Rows:
    token, position = np.zeros(capacity, np.int32), np.zeros(capacity, np.int32)
    subtree_end = np.arange(1, capacity + 1, dtype=np.int32)
    targets = []
    places = np.zeros(0, np.int32)  # Where each token of the current path stands in the row.
    used = 0
    for path, common in zip(paths, shared, strict=False):
        new = np.arange(used, used + len(path.tokens) - common, dtype=np.int32)
        token[new], position[new] = path.tokens[common:], np.arange(common, len(path.tokens))
        places, used = np.concatenate([places[:common], new]), used + len(new)
        subtree_end[places] = used
        targets.append(path.targets._replace(source=places[path.targets.source]))
    padding = blank_targets(capacity - sum(len(part.token) for part in targets))
    return Rows(token, position, subtree_end, join_targets([*targets, padding]))
