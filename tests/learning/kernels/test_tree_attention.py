import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hs_jax.learning.kernels.blocked_attention import blocked_attention, visible_blocks
from hs_jax.learning.kernels.tree_attention import tree_attention
from tests.support.kernels import dense_attention, device_mesh, output_and_gradients, random_forest

TOKENS, BLOCK = 96, 8
DENSE = jax.vmap(dense_attention)


def attend(q, k, v, ends):
    return tree_attention(q, k, v, ends, device_mesh(), functools.partial(blocked_attention, block=BLOCK))


@pytest.mark.parametrize("seed", range(3))
def test_output_and_gradients_equal_dense_masked_attention(seed):
    random = np.random.default_rng(seed)
    q, k, v, d_out = (jnp.array(random.normal(size=(2, TOKENS, heads, 16)), jnp.float32) for heads in (4, 2, 2, 4))
    ends = jnp.array([random_forest(2 * seed + row, TOKENS) for row in range(2)])
    ours, dense = (output_and_gradients(function, q, k, v, d_out, ends) for function in (attend, DENSE))
    for found, expected in zip(ours, dense, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)


def test_invisible_blocks_are_never_read():
    """NaN would spread from any block that was computed and then masked."""
    half = TOKENS // 2
    ends = jnp.repeat(jnp.array([[half, TOKENS]]), half, axis=1)
    x = jnp.ones((1, TOKENS, 2, 16)).at[:, :half].set(jnp.nan)
    arrays = output_and_gradients(attend, x, x, x, jnp.ones_like(x), ends)
    assert all(np.isfinite(array[:, half:]).all() for array in arrays)
    assert visible_blocks(ends.reshape(-1, BLOCK))[1].tolist() == [1, 2, 3, 4, 5, 6] * 2
