"""The gated delta rule (arXiv 2412.06464), a chunk of tokens at a time.

For each token and value head: S <- exp(g) S; S <- S + beta k (v - S^T k)^T; the output is S^T q. All that does not
depend on the state before a chunk is worked out first, for all chunks at once. What is left takes two matmuls a chunk.
A token with g = 0 and beta = 0 leaves the state as it is.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision
from jaxtyping import Array, Float

State = Float[Array, "*chunks key_heads group key_width value_width"]
Square = Float[Array, "*batch chunk chunk"]


class Signals(NamedTuple):
    channels: Float[Array, "*tokens key_heads channels"]  # A query, a key and the values that share them.
    log_decay: Float[Array, "*tokens key_heads group"]
    beta: Float[Array, "*tokens key_heads group"]


class Transition(NamedTuple):
    """Over a chunk, S becomes `decay S + keys^T (values - recall S)`."""

    decay: Float[Array, "*chunks key_heads group 1 1"]
    keys: Float[Array, "*chunks key_heads group chunk key_width"]
    values: Float[Array, "*chunks key_heads group chunk value_width"]
    recall: Float[Array, "*chunks key_heads group chunk key_width"]


class Readout(NamedTuple):
    """A chunk's outputs are `queries S + scores (values - recall S)`."""

    queries: Float[Array, "*chunks key_heads group chunk key_width"]
    scores: Float[Array, "*chunks key_heads group chunk chunk"]


def precision_for(dtype: jnp.dtype) -> Precision:
    """The rule is always computed in float32. Beside bfloat16, an accelerator may multiply that in its quick way."""
    return Precision.HIGHEST if dtype == jnp.float32 else Precision.HIGH


def convolve(
    window: Sequence[Float[Array, "*tokens key_heads channels"]], filters: Float[Array, "key_heads channels taps"]
) -> Float[Array, "*tokens key_heads channels"]:
    """`window` ends with the tokens themselves, and has their ancestors before them."""
    return jax.nn.silu(sum(tap * filters[..., index] for index, tap in enumerate(window)))


def chunk_terms(signals: Signals, key_width: int, precision: Precision) -> tuple[Transition, Readout]:
    """The signals are convolved, and their token axes are `chunks chunk`. A chunk's length is a power of 2."""
    matmul = functools.partial(jnp.matmul, precision=precision)
    q, k, v = jnp.split(signals.channels, [key_width, 2 * key_width], axis=-1)
    v = v.reshape(*signals.beta.shape, -1)
    q, k = _unit(q)[..., None, :] * key_width**-0.5, _unit(k)[..., None, :]
    q, k, v, g, beta = (jnp.moveaxis(x, 1, 3) for x in (q, k, v, signals.log_decay[..., None], signals.beta[..., None]))

    # Each span of decays is summed by itself. A difference of running sums would lose digits where a head forgets fast.
    causal = np.tri(g.shape[-2], dtype=np.float32)
    fading = causal * jnp.exp(jnp.matmul(causal, g * np.tril(causal, -1), precision=Precision.HIGHEST))
    solved = _inverse_of_unit_triangle(beta * matmul(k, k.mT) * fading, precision) * beta.mT
    from_start, to_end = jnp.exp(jnp.cumsum(g, axis=-2)), fading[..., -1:, :].mT
    transition = Transition(from_start[..., -1:, :], k * to_end, matmul(solved, v), matmul(solved, k * from_start))
    return transition, Readout(q * from_start, matmul(q, k.mT) * fading)


def advance(state: State, chunk: Transition, precision: Precision) -> State:
    return chunk.decay * state + jnp.matmul(chunk.keys.mT, _written(state, chunk, precision), precision=precision)


def read(
    state: State, chunk: Transition, readout: Readout, precision: Precision
) -> Float[Array, "*chunks chunk key_heads group value_width"]:
    """`state` is that before the chunk."""
    matmul = functools.partial(jnp.matmul, precision=precision)
    out = matmul(readout.queries, state) + matmul(readout.scores, _written(state, chunk, precision))
    return jnp.moveaxis(out, -2, -4)


def _written(state: State, chunk: Transition, precision: Precision) -> Float[Array, "*batch chunk value_width"]:
    return chunk.values - jnp.matmul(chunk.recall, state, precision=precision)


def _unit(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _inverse_of_unit_triangle(a: Square, precision: Precision) -> Square:
    """(I + A)^-1, for what `a` has below its diagonal. Both halves of the diagonal are inverted at once, and joined.

    A power series overflows where keys are alike, and JAX's triangular solve can deadlock on several CPU devices.
    """
    if not (half := a.shape[-1] // 2):
        return jnp.ones_like(a)
    halves = jnp.concatenate([a[..., :half, :half], a[..., half:, half:]], axis=-3)
    upper, lower = jnp.split(_inverse_of_unit_triangle(halves, precision), 2, axis=-3)
    corner = -jnp.matmul(jnp.matmul(lower, a[..., half:, :half], precision=precision), upper, precision=precision)
    return jnp.block([[upper, jnp.zeros_like(upper)], [corner, lower]])


@_inverse_of_unit_triangle.defjvp
def _(precision: Precision, primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    inverse, matmul = (
        _inverse_of_unit_triangle(primals[0], precision),
        functools.partial(jnp.matmul, precision=precision),
    )
    return inverse, -matmul(matmul(inverse, jnp.tril(tangents[0], -1)), inverse)
