import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hs_jax.learning.kernels.blocked_attention import blocked_attention, visible_blocks
from hs_jax.learning.kernels.tree_attention import tree_attention
from tests.support.kernels import dense_attention, random_forest
from tests.support.models import mesh_for

TOKENS, BLOCK = 96, 8
ATTEND = functools.partial(blocked_attention, block=BLOCK)


@pytest.mark.parametrize("seed", range(3))
def test_output_and_gradients_equal_dense_masked_attention(tiny_model, seed):
    random, mesh = np.random.default_rng(seed), mesh_for(tiny_model)
    q, k, v, d_out = (jnp.array(random.normal(size=(2, TOKENS, heads, 16)), jnp.float32) for heads in (4, 2, 2, 4))
    ends = jnp.array([random_forest(2 * seed + row, TOKENS) for row in range(2)])
    ours, our_vjp = jax.vjp(jax.jit(lambda *qkv: tree_attention(*qkv, ends, mesh, ATTEND)), q, k, v)
    dense, dense_vjp = jax.vjp(lambda *qkv: jax.vmap(dense_attention)(*qkv, ends), q, k, v)
    for found, expected in zip((ours, *our_vjp(d_out)), (dense, *dense_vjp(d_out)), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)


def test_invisible_blocks_are_never_read(tiny_model):
    """NaN would spread from any block that was computed and then masked."""
    half, mesh = TOKENS // 2, mesh_for(tiny_model)
    ends = jnp.repeat(jnp.array([[half, TOKENS]]), half, axis=1)
    x = jnp.ones((1, TOKENS, 2, 16)).at[:, :half].set(jnp.nan)
    out, vjp = jax.vjp(jax.jit(lambda *qkv: tree_attention(*qkv, ends, mesh, ATTEND)), x, x, x)
    assert all(np.isfinite(array[:, half:]).all() for array in (out, *vjp(jnp.ones_like(x))))
    assert visible_blocks(ends.reshape(-1, BLOCK))[1].tolist() == [1, 2, 3, 4, 5, 6] * 2
