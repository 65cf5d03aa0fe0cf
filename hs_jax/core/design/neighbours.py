"""What the nearest-neighbour schedule makes of a set of harnesses."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from hs_jax.core.design.perturbations import PERTURBATIONS, split_name
from hs_jax.core.design.space import PAPER, in_order, levels_of

Rows = Int[np.ndarray, "harnesses components"]
Distances = Int[np.ndarray, "harnesses harnesses"]
_NEVER = 1000  # A harness's distance from itself, since it is not its own neighbour.


def distances_of(names: Sequence[str]) -> Distances:
    """`hamming` for all pairs at once."""
    parts = [(levels_of(code) or {}, words) for code, words in map(split_name, names)]
    letters = in_order(letter for levels, _ in parts for letter in levels)
    rows = [[*(levels.get(c, 0) for c in letters), *(p in words for p in PERTURBATIONS)] for levels, words in parts]
    has_code = np.array([bool(levels) for levels, _ in parts])
    distances = np.where(has_code[:, None] & has_code, _distances(np.array(rows)), len(PAPER))
    np.fill_diagonal(distances, _NEVER)
    return distances


def exposure(distances: Distances, count: int, random_ties: bool = True) -> Float[np.ndarray, "harnesses"]:
    """Each harness's expected share of the episodes, when a uniform anchor brings its `count - 1` nearest."""
    size = len(distances)
    chances = np.eye(size)  # That the anchor of a row brings the harness of a column.
    if count > 1:
        ranks = distances if random_ties else distances * size + np.arange(size)
        last = np.sort(ranks, axis=1)[:, [count - 2]]
        sure, tied = ranks < last, ranks == last
        chances += sure + tied * (count - 1 - sure.sum(axis=1, keepdims=True)) / tied.sum(axis=1, keepdims=True)
    return chances.mean(axis=0) / count


def nearest(distances: Distances) -> tuple[float, float]:
    """How far a harness's nearest neighbours are, and how many it has, on average."""
    least = distances.min(axis=1, keepdims=True)
    return float(least.mean()), float((distances == least).sum(axis=1).mean())


def unfitness(rows: Rows) -> float:
    """Low where neighbours are close and few, so that "nearest" means something, and exposure at K = 2 is even."""
    distances = _distances(rows)
    distance, ties = nearest(distances)
    return round(distance + float(np.log(ties) + 20 * np.std(exposure(distances, 2)) * len(rows)), 9)


def _distances(rows: Rows) -> Distances:
    return sum((column[:, None] != column for column in rows.T), _NEVER * np.eye(len(rows), dtype=int))
