"""The few shapes that a step can have. Each is a program to compile.

A step's tokens lie in one line, whichever requests they are of. Only attention sees them as rows: a token that
comes alone is a row of its own, and a prompt is cut into runs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from hs_jax.core.settings import EngineSettings

RUN_TOKENS = 32
# Tokens in the steps that have no runs, and in those that do. A GPU takes about as long for one token as for 8.
_SIZES = {
    "cpu": ((1, 2, 4, 8, 16, 32), (48, 64, 128, 256)),
    "tpu": ((1, 2, 4, 8, 16, 32), (64, 128, 256, 512)),
    "gpu": ((8, 32), (64, 128, 256, 512, 2048)),
}


class Shape(NamedTuple):
    tokens: int
    singles: int  # Rows of one token.
    runs: int  # Rows of RUN_TOKENS. With none, a prompt's tokens are singles too,
    apart: bool = False  # unless no two singles may be of one request.

    def holds(self, lengths: Sequence[int]) -> bool:
        has_runs = sum(map(runs_in, lengths)) <= self.runs
        return sum(lengths) <= self.tokens and (has_runs or not (self.runs or self.apart))


def runs_in(length: int) -> int:
    return math.ceil(length / RUN_TOKENS) if length > 1 else 0


def step_shapes(settings: EngineSettings, platform: str, dtype: jnp.dtype, recurrent: bool = False) -> list[Shape]:
    """The smallest come first. A recurrent layer takes a step's singles side by side, but in a deterministic step."""
    # To multiply a single row of bfloat16, a CPU would first convert the whole weight to float32.
    fewest = 2 if platform == "cpu" and dtype != jnp.float32 else 1
    most = max(settings.max_batch, fewest)
    if settings.deterministic:
        return [Shape(most, most, 0)]
    small, large = map(list, _SIZES[platform])
    while large[-1] < 2 * most:
        large.append(2 * large[-1])
    shapes = [Shape(size, size, 0, recurrent) for size in sorted({min(size, most) for size in small if size >= fewest})]
    # Twice the runs that the tokens would fill, since each prompt's last run is partly empty.
    return shapes + [Shape(size, min(size, most), 2 * size // RUN_TOKENS) for size in large]


def draw_sizes(shapes: Sequence[Shape]) -> list[int]:
    """The numbers of tokens that can be sampled at once."""
    return sorted({shape.singles for shape in shapes})
