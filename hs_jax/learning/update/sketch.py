"""A gradient's sketch: its values at fixed coordinates of the last layers (HarnessBandit, arXiv 2609.13739).

The cosine of two sketches estimates that of the two gradients in those layers.
"""

import itertools
import math
from collections.abc import Mapping
from random import Random

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hs_jax.learning.model.architecture import Architecture
from hs_jax.learning.model.weights import trained_names, weight_table

Coordinates = Mapping[str, Int[np.ndarray, "axes points"]]  # By the name of a weight.


def choose_coordinates(architecture: Architecture, layers: int, size: int, seed: int) -> Coordinates:
    """One at random from each of `size` equal stretches of the weights, so each tensor has its share."""
    table, first = weight_table(architecture), architecture.layers - layers
    counts = {name: sum(layer >= first for layer in table[name].layers) for name in trained_names(architecture)}
    shapes = {name: (count, *table[name].shape[1:]) for name, count in counts.items() if count}
    starts = [0, *itertools.accumulate(map(math.prod, shapes.values()))]
    size = min(size, starts[-1])
    edges = np.arange(size + 1) * starts[-1] // size
    random = Random(seed)  # Unlike NumPy's generators, it gives the same numbers in every version, as a resume needs.
    flat = edges[:-1] + (np.diff(edges) * [random.random() for _ in range(size)]).astype(np.int64)
    coordinates = {}
    for (name, shape), (start, end) in zip(shapes.items(), itertools.pairwise(starts), strict=True):
        layer, *inner = np.unravel_index(flat[(start <= flat) & (flat < end)] - start, shape)
        coordinates[name] = np.array([layer + table[name].shape[0] - shape[0], *inner], np.int32)
    return coordinates


def sketch(grads: Mapping[str, Array], coordinates: Coordinates) -> Float[Array, "size"]:
    """Indexed by axis, each device reads its own shard. Flattening a weight first would gather all of it."""
    return jnp.concatenate([jnp.zeros(0), *(grads[name][tuple(points)] for name, points in coordinates.items())])
