"""Where images lie among tokens.

Invariant: two sequences have the same keys up to a place only if the model is given the same up to there. So whatever
shares prefixes compares keys, and never ids, which are alike for all images of one size.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from hs_jax.core.trajectory.images import ImageSpan

PATCH = -1  # In place of an id on a device: the token's embedding comes from an image.

Keys = Int[np.ndarray, "tokens"]


def token_keys(ids: Sequence[int], images: Sequence[ImageSpan]) -> Keys:
    """The ids, but for each placeholder a negative number that is made of its image's digest."""
    keys = np.array(ids, np.int64)
    for span in images:
        own = keys[span.start : span.stop]
        own[own == own[0]] = -1 - (int(span.image.name[:16], 16) >> 1)
    return keys


def patches_of(keys: Keys | Sequence[int], span: ImageSpan) -> Int[np.ndarray, "patches"]:
    """The places of an image's embeddings, as far as the keys reach."""
    return span.start + np.flatnonzero(np.asarray(keys[span.start : span.stop]) < 0)


def positions(images: Sequence[ImageSpan], start: int, stop: int) -> Int[np.ndarray, "tokens 3"]:
    """Qwen's time, row and column, for the tokens from `start` to `stop`. For text the three are equal.

    A grid that begins at p takes (p, p + row, p + column), and text goes on at p + max(rows, columns).
    """
    places, grids = np.arange(start, stop), [span for span in images if span.columns and span.start < stop]
    shift = sum(_places_saved(span) for span in grids if span.stop <= start)  # While decoding, that is all of them.
    found = np.repeat(places[:, None] - shift, 3, axis=1)
    for span in (span for span in grids if span.stop > start):
        inside = (span.start <= places) & (places < span.stop)
        row, column = np.divmod(places[inside] - span.start, span.columns)
        found[inside] = span.start - shift + np.stack([0 * row, row, column], axis=1)
        found[places >= span.stop] -= _places_saved(span)
        shift += _places_saved(span)
    return found.astype(np.int32)


def _places_saved(span: ImageSpan) -> int:
    count = span.stop - span.start
    return count - max(count // span.columns, span.columns)
