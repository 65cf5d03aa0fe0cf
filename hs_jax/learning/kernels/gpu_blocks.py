"""What the Triton kernels do with blocks. Triton checks no bounds, and a block's sides are powers of two."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

Ref = Any  # A kernel's window on an array.

_SHORTEST_SIDE = 16  # That a tensor core multiplies.


def side_for(length: int) -> int:
    """The shortest side of a block that holds `length`."""
    return max(pl.next_power_of_2(length), _SHORTEST_SIDE)


def dot(a: Float[Array, "rows inner"], b: Float[Array, "inner columns"]) -> Float[Array, "rows columns"]:
    """Summed in float32. Left to itself, Triton would round float32 factors to TF32."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    return jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)
