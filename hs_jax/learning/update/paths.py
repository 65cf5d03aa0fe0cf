"""From an episode's tree of calls to root-to-leaf paths, on which each trained token is a target once."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hs_jax.core.trajectory.images import ImageSpan
from hs_jax.core.trajectory.tree import Call, image_spans, path_to, token_ids, tokens_of
from hs_jax.learning.update.rows import Targets, blank_targets
from hs_jax.learning.vision.places import Keys, token_keys


class Stretch(NamedTuple):
    """The routes of some tokens of a path. They stay packed, since most are shared and never needed."""

    start: int
    stop: int
    routes: str


class Path(NamedTuple):
    tokens: Keys
    targets: Targets  # Their sources index `tokens`.
    routes: Sequence[Stretch] = ()
    images: Sequence[ImageSpan] = ()


def episode_paths(
    calls: Sequence[Call], index: int, advantage: float, role_weights: Mapping[str, float], repeat_shared: bool = False
) -> list[Path]:
    """Every segment inherits the episode's advantage. A call of weight 0 is context at most.

    With `repeat_shared`, a token is a target on every path through it.
    """
    offsets = np.cumsum([0, *(len(tokens_of(call).sampled) for call in calls)])
    weights = [role_weights.get(call.role, 0) * (role_weights.get("dead", 0) if call.dead else 1) for call in calls]
    untaken = {number for number, weight in enumerate(weights) if weight > 0}
    paths = []
    while untaken:
        leaf = max(untaken)  # Children come after their parents.
        parts, routes, length = [], [], 0
        for number in path_to(calls, leaf):
            tokens = tokens_of(calls[number])
            count, start = len(tokens.sampled), max(length - 1, 0)
            length += len(tokens.context) + count
            routes += [Stretch(start, length - 1, tokens.routes)] * bool(tokens.routes)
            if number in untaken or (repeat_shared and weights[number] > 0):
                untaken.discard(number)
                parts.append(
                    blank_targets(count)._replace(
                        source=np.arange(length - count - 1, length - 1, dtype=np.int32),
                        token=np.array(tokens.sampled, np.int32),
                        episode=np.full(count, index, np.int32),
                        offset=np.arange(offsets[number], offsets[number + 1], dtype=np.int32),
                        weight=np.full(count, weights[number], np.float32),
                        advantage=np.full(count, advantage, np.float32),
                        rollout_logprob=np.array(tokens.logprobs, np.float32),
                    )
                )
        images = image_spans(calls, leaf)
        # The last token is only ever predicted, so it needs no place in a row.
        paths.append(Path(token_keys(token_ids(calls, leaf)[:-1], images), join_targets(parts), routes, images))
    return paths


def cut_path(path: Path, length: int) -> Path:
    """The first `length` tokens, with the targets that follow from them."""
    kept = path.targets.source < length
    return Path(path.tokens[:length], Targets(*(column[kept] for column in path.targets)), images=path.images)


def join_targets(parts: list[Targets]) -> Targets:
    return Targets(*(np.concatenate(column) for column in zip(*parts, strict=True)))
