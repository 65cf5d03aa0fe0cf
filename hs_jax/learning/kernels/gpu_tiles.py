"""How the GPU kernels cut up their work. `launch/accelerator.sh cuda tune` prints the best lines for a GPU.

The lines here were chosen with the compiler alone, to fit in shared memory and registers. None has been timed.
"""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp


class AttentionTile(NamedTuple):
    own: int  # The tokens whose results a program computes.
    step: int  # The other tokens that it reads at a time.
    warps: int
    stages: int  # Of the pipeline that loads ahead. Each takes shared memory.


class AttentionTiles(NamedTuple):
    forward: AttentionTile
    dq: AttentionTile
    dkv: AttentionTile


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    step: int  # Along the axis that is summed over.
    warps: int
    stages: int


class MatmulTiles(NamedTuple):
    product: MatmulTile  # Also of the inputs' gradient.
    weight_gradient: MatmulTile


_GENERATIONS = {"sm80": r"\bA(100|800|30)\b", "sm90": r"\bG?H(100|200|800|20)\b", "sm100": r"\bG?B[123]00\b"}

# By generation, dtype and the widest head. "any" fits in 99 KiB of shared memory, the least of any GPU since Ampere.
# Hopper's quickest matmul instruction takes 64 rows, so there a program owns at least so many tokens.
ATTENTION = {
    ("sm80", "bfloat16", 128): ((128, 64, 8, 3), (128, 32, 8, 3), (128, 32, 8, 3)),
    ("sm90", "bfloat16", 128): ((128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    ("sm90", "bfloat16", 256): ((128, 32, 8, 2), (128, 32, 8, 2), (64, 32, 8, 2)),
    ("sm100", "bfloat16", 128): ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3)),
    ("any", "bfloat16", 128): ((64, 32, 4, 2), (64, 32, 4, 2), (64, 16, 4, 2)),
    ("any", "bfloat16", 256): ((64, 16, 4, 2), (32, 16, 4, 2), (32, 16, 8, 2)),
    ("any", "float32", 128): ((32, 32, 8, 1), (32, 16, 8, 2), (32, 32, 8, 1)),
    ("any", "float32", 256): ((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
}
MATMUL = {
    ("sm80", "bfloat16"): ((128, 128, 32, 4, 4), (128, 128, 32, 4, 4)),
    ("sm90", "bfloat16"): ((128, 256, 64, 8, 3), (128, 256, 64, 8, 3)),
    ("sm100", "bfloat16"): ((128, 256, 64, 8, 3), (128, 256, 64, 8, 3)),
    ("any", "bfloat16"): ((128, 128, 32, 8, 3), (128, 128, 32, 8, 3)),
    ("any", "float32"): ((64, 64, 16, 4, 2), (64, 64, 16, 4, 2)),
}


def generation() -> str:
    """Of the GPU that is being compiled for. Inside a shard_map that is the mesh's, which may be only a description."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.local_devices()[0]
    return next((name for name, pattern in _GENERATIONS.items() if re.search(pattern, device.device_kind)), "any")


def attention_tiles(dtype: jnp.dtype, head_width: int) -> AttentionTiles:
    for name in (generation(), "any"):
        if keys := [key for key in ATTENTION if key[:2] == (name, dtype.name) and head_width <= key[2]]:
            return AttentionTiles(*map(AttentionTile._make, ATTENTION[min(keys)]))
    raise NotImplementedError(f"There are no tiles for heads of width {head_width} in {dtype.name}.")


def matmul_tiles(dtype: jnp.dtype) -> MatmulTiles:
    line = MATMUL.get((generation(), dtype.name)) or MATMUL["any", dtype.name]
    return MatmulTiles(*map(MatmulTile._make, line))
