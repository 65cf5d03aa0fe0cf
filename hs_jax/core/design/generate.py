"""A training set and a held-out set for any space. Both are a function of the space, the budget and the seed."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.random import RandomState  # Unlike a Generator's, its stream is the same in every version of NumPy.

from hs_jax.core.design.arrays import could_exist, draw_array, fewest_rows
from hs_jax.core.design.neighbours import Rows, unfitness
from hs_jax.core.design.search import search
from hs_jax.core.design.space import Space, code_of
from hs_jax.core.errors import UserError
from hs_jax.core.seeds import derive_seed

MOST_HARNESSES = 256
_DRAWS = 200


def generate(space: Space, budget: int, seed: int) -> tuple[list[str], list[str]]:
    train, heldout = generate_rows(list(space.values()), budget, seed)

    def codes(rows: Rows) -> list[str]:
        return [code_of(dict(zip(space, row, strict=True))) for row in sorted(rows.tolist())]

    return codes(train), codes(heldout)


def generate_rows(sizes: Sequence[int], budget: int, seed: int) -> tuple[Rows, Rows]:
    """The smallest known array within the budget, or else `budget` rows; and the held-out rows."""
    if not max(sizes) <= budget <= MOST_HARNESSES:
        raise UserError(f"--budget must be from {max(sizes)}, so that every level occurs, to {MOST_HARNESSES}.")
    random = RandomState(derive_seed(seed, "design") % 2**32)
    train = smallest_array(sizes, budget, random)
    count, total = budget if train is None else len(train), math.prod(sizes)
    if 2 * count > total:
        raise UserError(f"{count} of {total} harnesses leave no room for as many held-out ones. Lower --budget.")
    if train is None:
        train = search(count, sizes, np.empty((0, len(sizes)), int), random)
    train = (train - train[0]) % sizes  # So that it holds the base harness.
    heldout = _held_out(train, sizes, random)
    if not _distinct(np.vstack([train, heldout])):
        raise UserError(f"No {count} harnesses with a disjoint held-out set were found. Lower --budget.")
    return train, heldout


def smallest_array(sizes: Sequence[int], most: int, random: RandomState) -> Rows | None:
    """Of those drawn, the one that suits the nearest-neighbour schedule best."""
    for count in range(1, most + 1):
        if could_exist(count, sizes):
            drawn = (draw_array(count, sizes, random) for _ in range(_DRAWS))
            known = itertools.takewhile(lambda rows: rows is not None, drawn)
            if usable := [rows for rows in known if rows is not None and _distinct(rows) and _is_array(rows, sizes)]:
                return min(usable, key=unfitness)
    return None


def _held_out(train: Rows, sizes: Sequence[int], random: RandomState) -> Rows:
    """Enough rows to tell all effects apart, and up to twice that where it makes every level's count equal."""
    room, period = math.prod(sizes) - len(train), math.lcm(*sizes)
    least = min(max(len(train), fewest_rows(sizes)), room)
    even = math.ceil(least / period) * period
    count = even if even <= min(2 * least, room) else least
    for _ in range(_DRAWS if count == len(train) else 0):  # With its levels renamed, a set keeps its balance.
        renamed = np.column_stack([random.permutation(size)[old] for size, old in zip(sizes, train.T, strict=True)])
        if _distinct(np.vstack([train, renamed])):
            return renamed
    return search(count, sizes, train, random)


def _distinct(rows: Rows) -> bool:
    return len(set(map(tuple, rows.tolist()))) == len(rows)


def _is_array(rows: Rows, sizes: Sequence[int]) -> bool:
    pairs = itertools.combinations(zip(rows.T, sizes, strict=True), 2)
    return not any(np.ptp(np.bincount(a * n + b, minlength=m * n)) for (a, m), (b, n) in pairs)
