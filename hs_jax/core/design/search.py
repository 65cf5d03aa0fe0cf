"""A well-balanced set of any size, by simulated annealing.

Each column starts with its levels as even as can be, and swaps within a column keep them so. What is lowered is the
chi-squared distance of the pairs of levels from even. Up to constants, that is the sum over pairs of rows of their
squared agreement, in which a column weighs as much as it has levels.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int
from numpy.random import RandomState

from hs_jax.core.design.neighbours import Rows

_STEPS_PER_CELL, _MOST_STEPS = 30, 6000
_CANDIDATES = 32  # Rows among which a step chooses its swap.
_HOT, _COLD = 1.0, 0.15  # In units of the weight of a typical pair of columns.
_TWIN = 10**6  # What a repeated row costs.


def search(count: int, sizes: Sequence[int], taken: Rows, random: RandomState) -> Rows:
    """`count` rows that, if it succeeds, differ from each other and from those of `taken`."""
    weights = np.array(sizes)
    rows = np.column_stack([random.permutation(np.arange(count) % size) for size in sizes])
    table = np.vstack([rows, taken])
    steps = min(_STEPS_PER_CELL * rows.size, _MOST_STEPS)
    cost = least = 0
    for step, temperature in enumerate(np.geomspace(_HOT, _COLD, steps) * weights.mean() ** 2):
        column, some = step % len(sizes), random.permutation(count)[:_CANDIDATES]
        changes = _changes(table, count, weights, column, some)
        a, b = divmod(int(np.argmin(changes - temperature * random.gumbel(size=changes.shape))), len(some))
        table[some[[a, b]], column] = table[some[[b, a]], column]
        cost += changes[a, b]
        if cost < least:
            least, rows = cost, table[:count].copy()
    return rows


def _changes(
    table: Rows, count: int, weights: Int[np.ndarray, "components"], column: int, some: Int[np.ndarray, "some"]
) -> Int[np.ndarray, "some some"]:
    """The change in cost if two of `some` rows swap their levels. Rows after `count` are only to be avoided."""
    others, index = weights * (np.arange(len(weights)) != column), np.arange(len(some))
    agreement = (table[some, None] == table) @ others
    if_alike = weights[column] * agreement * (np.arange(len(table)) < count) + _TWIN * (agreement == others.sum())
    if_alike[index, some] = 0
    levels = table[some, column]
    at_level_of = (if_alike @ (table[:, [column]] == np.arange(weights[column])))[:, levels]
    moves = at_level_of - at_level_of[index, index, None]
    return moves + moves.T - 2 * if_alike[:, some] * (levels[:, None] != levels)
