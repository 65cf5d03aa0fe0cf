"""Matmuls in the compute dtype, whose weights may be float32 masters.

Operands are rounded to the compute dtype, but here a master's gradient never is: it is summed over tokens, chunks and
devices in float32.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float

Inputs = Float[Array, "rows inputs"]
Weight = Float[Array, "outputs inputs"]
Outputs = Float[Array, "rows outputs"]


def einsum(subscripts: str, a: Array, b: Array, *, dtype: jnp.dtype | type | None = None) -> Array:
    """`b` is rounded to the dtype of `a`, which is also the result's unless `dtype` says otherwise."""
    b, dtype = b.astype(a.dtype), dtype or a.dtype
    if a.dtype == jnp.float32:  # Accelerators would quietly multiply it at a lower precision.
        return jnp.einsum(subscripts, a, b, precision=jax.lax.Precision.HIGHEST).astype(dtype)

    def product(result: jnp.dtype | type) -> Array:
        return jnp.einsum(subscripts, a, b, preferred_element_type=result).astype(dtype)

    if dtype == jnp.float32:
        return product(dtype)
    # XLA uses a CPU's bfloat16 units only for a float32 result. For any other it widens the operands.
    return jax.lax.platform_dependent(cpu=lambda: product(jnp.float32), default=lambda: product(dtype))


def transposed(x: Float[Array, "*batch rows columns"]) -> Float[Array, "*batch columns rows"]:
    """On a CPU bfloat16 is really moved, since XLA widens a left operand that is summed over its rows."""
    if x.dtype == jnp.float32:
        return x.mT
    moved = functools.partial(with_layout_constraint, layouts=Layout(tuple(range(x.ndim))))
    return jax.lax.platform_dependent(x.mT, cpu=moved, default=lambda x: x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def linear(x: Inputs, weight: Weight, dtype: jnp.dtype | type) -> Outputs:
    """x W^T, multiplied in the dtype of `x` and returned in `dtype`."""
    return einsum("ri,oi->ro", x, weight, dtype=dtype)


def _forward(x: Inputs, weight: Weight, dtype: jnp.dtype | type) -> tuple[Outputs, tuple[Inputs, Weight]]:
    return einsum("ri,oi->ro", x, weight, dtype=dtype), (x, weight)


def _backward(_: jnp.dtype | type, saved: tuple[Inputs, Weight], d_out: Outputs) -> tuple[Inputs, Weight]:
    x, weight = saved
    d_out = d_out.astype(x.dtype)  # One float32 operand would make both products float32.
    return einsum("ro,oi->ri", d_out, weight), einsum("or,ri->oi", transposed(d_out), x, dtype=weight.dtype)


linear.defvjp(_forward, _backward)


@jax.custom_jvp
def standing_in(rounded: Array, master: Array) -> Array:
    """The value of `rounded`, with the dtype and gradient of `master`, which is never read.

    So a weight can be rounded once, before it is gathered or a loop begins, and still get a float32 gradient.
    """
    return rounded.astype(master.dtype)


standing_in.defjvp(lambda primals, tangents: (primals[0].astype(primals[1].dtype), tangents[1]))
