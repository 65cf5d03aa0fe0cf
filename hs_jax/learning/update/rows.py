"""Tree rows: a forest of token sequences in depth-first order, and the tokens to predict from it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from hs_jax.core.trajectory.images import Image
from hs_jax.core.trajectory.routes import UNROUTED
from hs_jax.learning.model.architecture import Architecture, Experts

CHUNK = 64  # Of a recurrent layer. It divides every row length.

Integers = Int[Array | np.ndarray, "*rows targets"]
Floats = Float[Array | np.ndarray, "*rows targets"]


class Targets(NamedTuple):
    """A list apart from the tokens: a branch point has several, and so has a token that two rollouts share."""

    source: Integers  # The token in the row after which this one was sampled.
    token: Integers
    episode: Integers  # Its index in the batch.
    offset: Integers  # Among the episode's sampled tokens, in the order of its calls.
    weight: Floats  # 0 for padding.
    advantage: Floats
    rollout_logprob: Floats
    old_value: Floats  # These two are PPO's: the critic's value before the step, and what it should have been.
    value_target: Floats


def blank_targets(*shape: int) -> Targets:
    """All padding."""
    return Targets(*[np.zeros(shape, np.int32)] * 4, *[np.zeros(shape, np.float32)] * 5)


class Shown(NamedTuple):
    """An image in a row. If the row shares its beginning, that is shown before."""

    image: Image
    places: Int[np.ndarray, "patches"]
    skipped: int  # Of its embeddings.


class Rows(NamedTuple):
    """Key k is visible to query q exactly when k <= q < subtree_end[k]. Padding sees only itself."""

    token: Int[Array | np.ndarray, "*rows tokens"]
    position: Int[Array | np.ndarray, "*rows tokens"]  # The depth in the tree. With images it has a last axis of 3.
    subtree_end: Int[Array | np.ndarray, "*rows tokens"]
    targets: Targets
    old_logprob: Floats | None = None  # None means the current weights, as in a step's first update.
    reference_logprob: Floats | None = None
    chunk_parent: Int[Array | np.ndarray, "*rows chunks"] | None = None  # For recurrent layers. A root has -1.
    routes: Int[Array | np.ndarray, "*rows tokens layers per_token"] | None = None  # To replay, or else UNROUTED.
    # The host has the images of each row. As the rows go to the devices, they become the embeddings of the patches.
    images: Sequence[Sequence[Shown]] = ()
    patches: Float[Array | np.ndarray, "*rows tokens width"] | None = None


class RowForm(NamedTuple):
    """What a model needs of its rows."""

    chunk: int = 1  # Paths share whole chunks of so many tokens, and are padded to whole ones.
    layers: int = 0
    experts: Experts | None = None  # If their routes are replayed.
    images: bool = False


PLAIN = RowForm()


def row_form(a: Architecture, replays_routes: bool = False) -> RowForm:
    return RowForm(CHUNK if a.recurrence else 1, a.layers, a.experts if replays_routes else None)


def padding_rows(rows: int, tokens: int, form: RowForm = PLAIN) -> Rows:
    """To compile for, or to fill."""
    token, position = np.zeros((2, rows, tokens), np.int32)
    subtree_end = np.tile(np.arange(1, tokens + 1, dtype=np.int32), (rows, 1))
    padding = Rows(token, position, subtree_end, blank_targets(rows, tokens))
    if form.images:
        padding = padding._replace(position=np.zeros((rows, tokens, 3), np.int32))
    if form.chunk > 1:
        padding = padding._replace(chunk_parent=np.full((rows, tokens // form.chunk), -1, np.int32))
    if form.experts:
        shape = (rows, tokens, form.layers, form.experts.per_token)
        padding = padding._replace(routes=np.full(shape, UNROUTED, np.int16))
    return padding
