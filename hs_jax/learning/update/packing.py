"""Packs paths into tree rows, so that a shared prefix is computed once.

Sorted token sequences are their own prefix tree in depth-first order: each adds what it does not share with
the one before. A row takes some of them, and another row repeats the trunk. A path is never divided, so
each target lands in exactly one row.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from hs_jax.learning.model.sharding import ROW_ALIGNMENT
from hs_jax.learning.update.paths import Path, join_targets
from hs_jax.learning.update.rows import Rows, blank_targets
from hs_jax.learning.update.splitting import Forest, split_forest

_SIXTEENTHS = (1, 2, 4, 7, 11, 14, 16)  # Of the longest row. Plain halvings would pad about twice as much.


class Packed(NamedTuple):
    micro_batches: list[Rows]
    flat_tokens: int  # What the paths would take apart.
    tree_tokens: int


def bucket_sizes(row_tokens: int) -> list[int]:
    """The few row lengths that are ever compiled, ascending. A row holds as many targets as tokens."""
    return sorted({math.ceil(row_tokens * part / 16 / ROW_ALIGNMENT) * ROW_ALIGNMENT for part in _SIXTEENTHS})


def pack(paths: Sequence[Path], buckets: Sequence[int], rows_per_batch: int) -> Packed:
    """Micro-batches of `rows_per_batch` rows of one length, so that every device has the same load."""
    paths = sorted(paths, key=lambda path: path.tokens.astype(">u4").tobytes())
    tokens = np.array([len(path.tokens) for path in paths], int)
    targets = np.array([len(path.targets.token) for path in paths], int)
    if (longest := np.maximum(tokens, targets).max(initial=0)) > buckets[-1]:
        raise ValueError(f"A path of {longest} tokens does not fit in a row of {buckets[-1]}.")
    forest = Forest(tokens, targets, np.array(_shared_with_previous(paths)[: len(paths)], int))

    micro_batches, tree_tokens = [], 0
    for capacity, members in split_forest(forest, buckets, rows_per_batch):
        rows, used = zip(*(_row([paths[index] for index in row], capacity) for row in members), strict=True)
        micro_batches.append(jax.tree.map(lambda *columns: np.stack(columns), *rows))
        tree_tokens += sum(used)
    return Packed(micro_batches, int(tokens.sum()), tree_tokens)


def _shared_with_previous(paths: Sequence[Path]) -> list[int]:
    return [0, *(_common_prefix(a.tokens, b.tokens) for a, b in itertools.pairwise(paths))]


def _common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _row(paths: Sequence[Path], capacity: int) -> tuple[Rows, int]:
    """The row of these sorted paths, and how much of it they use."""
    token, position = np.zeros(capacity, np.int32), np.zeros(capacity, np.int32)
    subtree_end = np.arange(1, capacity + 1, dtype=np.int32)
    targets = []
    places = np.zeros(0, np.int32)  # Where each token of the current path stands in the row.
    used = 0
    for path, common in zip(paths, _shared_with_previous(paths), strict=False):
        new = np.arange(used, used + len(path.tokens) - common, dtype=np.int32)
        token[new], position[new] = path.tokens[common:], np.arange(common, len(path.tokens))
        places, used = np.concatenate([places[:common], new]), used + len(new)
        subtree_end[places] = used
        targets.append(path.targets._replace(source=places[path.targets.source]))
    padding = blank_targets(capacity - sum(len(part.token) for part in targets))
    return Rows(token, position, subtree_end, join_targets([*targets, padding])), used
