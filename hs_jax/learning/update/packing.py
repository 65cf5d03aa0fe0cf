"""Packs paths into tree rows, so that a shared prefix is computed once.

Sorted token sequences are their own prefix tree in depth-first order: each adds what it does not share with
the one before. A row takes some of them, and another row repeats the trunk. A path is never divided, so
each target lands in exactly one row. Tokens are compared by their keys, which tell images apart.

A recurrent layer has a state to branch from only after each chunk. So there, sharing is rounded down to whole chunks,
and each path is padded to the end of its last. A token that paths share has one route: that of the first in its row.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from hs_jax.core.errors import UserError
from hs_jax.core.trajectory.routes import UNROUTED, Routes, unpack_routes
from hs_jax.learning.model.sharding import ROW_ALIGNMENT
from hs_jax.learning.update.paths import Path, Stretch, join_targets
from hs_jax.learning.update.rows import PLAIN, RowForm, Rows, Shown, blank_targets, padding_rows
from hs_jax.learning.update.splitting import Forest, split_forest
from hs_jax.learning.vision.places import PATCH, patches_of, positions

_SIXTEENTHS = (1, 2, 4, 7, 11, 14, 16)  # Of the longest row. Plain halvings would pad about twice as much.


class Packed(NamedTuple):
    micro_batches: list[Rows]
    flat_tokens: int  # What the paths would take apart.
    tree_tokens: int


def bucket_sizes(row_tokens: int) -> list[int]:
    """The few row lengths that are ever compiled, ascending. A row holds as many targets as tokens."""
    return sorted({math.ceil(row_tokens * part / 16 / ROW_ALIGNMENT) * ROW_ALIGNMENT for part in _SIXTEENTHS})


def pack(paths: Sequence[Path], buckets: Sequence[int], rows_per_batch: int, form: RowForm = PLAIN) -> Packed:
    """Micro-batches of `rows_per_batch` rows of one length, so that every device has the same load."""
    paths = sorted(paths, key=lambda path: path.tokens.astype(">i8").tobytes())
    form = form._replace(images=any(path.images for path in paths))
    tokens = np.array([len(path.tokens) for path in paths], int)
    targets = np.array([len(path.targets.token) for path in paths], int)
    if (longest := np.maximum(tokens, targets).max(initial=0)) > buckets[-1]:
        raise ValueError(f"A path of {longest} tokens does not fit in a row of {buckets[-1]}.")
    shared = np.array(_shared_with_previous(paths, form.chunk)[: len(paths)], int)
    forest = Forest(tokens + -tokens % form.chunk, targets, shared)

    micro_batches, tree_tokens = [], 0
    for capacity, members in split_forest(forest, buckets, rows_per_batch):
        rows, used = zip(*(_row([paths[index] for index in row], capacity, form) for row in members), strict=True)
        stacked = jax.tree.map(lambda *columns: np.stack(columns), *(row._replace(images=()) for row in rows))
        micro_batches.append(stacked._replace(images=[row.images[0] for row in rows]) if form.images else stacked)
        tree_tokens += sum(used)
    return Packed(micro_batches, int(tokens.sum()), tree_tokens)


def _shared_with_previous(paths: Sequence[Path], chunk: int) -> list[int]:
    return [0, *(_common_prefix(a.tokens, b.tokens) // chunk * chunk for a, b in itertools.pairwise(paths))]


def _common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _row(paths: Sequence[Path], capacity: int, form: RowForm) -> tuple[Rows, int]:
    """The row of these sorted paths, and how many of its tokens are real."""
    row = jax.tree.map(lambda column: column[0], padding_rows(1, capacity, form))
    targets, shown = [], list[Shown]()
    places = np.zeros(0, np.int32)  # Where each token of the current path stands in the row.
    used = real = 0
    for path, common in zip(paths, _shared_with_previous(paths, form.chunk), strict=False):
        new = np.arange(used, used + len(path.tokens) - common, dtype=np.int32)
        row.token[new], end = np.maximum(path.tokens[common:], PATCH), len(path.tokens)
        row.position[new] = positions(path.images, common, end) if form.images else np.arange(common, end)
        places = np.concatenate([places[:common], new])
        row.subtree_end[places] = used + len(new)
        for span in (span for span in path.images if span.stop > common):
            own = patches_of(path.tokens, span)
            shown += [Shown(span.image, places[own[own >= common]], int(np.sum(own < common)))] * bool(len(own))
        if row.chunk_parent is not None:
            chunks = places[:: form.chunk] // form.chunk
            row.chunk_parent[chunks[1:]] = chunks[:-1]
        if row.routes is not None:
            for stretch in (stretch for stretch in path.routes if stretch.stop > common):
                start = max(stretch.start, common)
                row.routes[places[start : stretch.stop]] = _unpacked(stretch, form)[start - stretch.start :]
        targets.append(path.targets._replace(source=places[path.targets.source]))
        used, real = used + len(new) + -len(new) % form.chunk, real + len(new)
    padding = blank_targets(capacity - sum(len(part.token) for part in targets))
    return row._replace(targets=join_targets([*targets, padding]), images=[shown]), real


def _unpacked(stretch: Stretch, form: RowForm) -> Routes:
    """An expert that does not exist would silently add nothing."""
    assert form.experts
    routes, shape = unpack_routes(stretch.routes), (stretch.stop - stretch.start, form.layers, form.experts.per_token)
    if routes.shape != shape or not np.all((routes >= UNROUTED) & (routes < form.experts.count)):
        raise UserError(
            f"The engine recorded routes of shape {routes.shape}, with experts up to {routes.max(initial=0)}. They "
            f"must have shape {shape}, and stay below {form.experts.count}. Or set train.replay_routes=False."
        )
    return routes
