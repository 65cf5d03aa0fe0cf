import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hs_jax.learning.kernels.blocked_attention import blocked_attention
from hs_jax.learning.kernels.choice import PORTABLE, Kernels, checked_kernels, fused_kernels
from hs_jax.learning.kernels.gpu_matmul import gpu_matmul
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.grouped_matmul import megablox_matmul, tiled_matmul
from tests.support.models import write_moe

FLOAT32 = jnp.dtype("float32")


@pytest.fixture(scope="module")
def architecture(tmp_path_factory):
    return read_architecture(write_moe(tmp_path_factory.mktemp("moe"), head_dim=128))


@pytest.mark.parametrize(
    "matmul", [tiled_matmul, *(functools.partial(fused, interpret=True) for fused in (megablox_matmul, gpu_matmul))]
)
def test_grouped_matmuls_and_their_gradients_equal_ragged_dot(matmul):
    random = np.random.default_rng(0)
    x, matrices, d_out = (jnp.array(random.normal(size=s), jnp.float32) for s in [(96, 16), (5, 8, 16), (96, 8)])

    @functools.partial(jax.jit, static_argnums=0)
    def both(function, sizes):
        out, backward = jax.vjp(lambda *floats: function(*floats, sizes), x, matrices)
        return out, *backward(d_out)

    def ragged(x, matrices, sizes):
        return jax.lax.ragged_dot(x, matrices.mT, sizes)

    skewed = [random.multinomial(96, random.dirichlet([0.4] * 6))[:5] for _ in range(20)]
    for sizes in np.array([*skewed, [0] * 5, [0, 0, 96, 0, 0], [1, 1, 1, 1, 92]], np.int32):
        for found, expected in zip(both(matmul, sizes), both(ragged, sizes), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)


def causal_only(q, k, v, ends):
    return blocked_attention(q, k, v, jnp.full_like(ends, len(ends)))


def wrong_backward(q, k, v, ends):
    return blocked_attention(q, 2 * k - jax.lax.stop_gradient(k), v, ends)


def not_a_number(q, k, v, ends):
    return q * jnp.nan


def unsupported(q, k, v, ends):
    raise NotImplementedError("The chip is too old")


@pytest.mark.parametrize(
    ("attention", "why"),
    [(causal_only, "differs"), (wrong_backward, "differs"), (not_a_number, "nan"), (unsupported, "too old")],
)
def test_a_wrong_fused_kernel_gives_way_with_a_warning_and_a_right_one_stays(architecture, attention, why):
    right = functools.partial(tiled_matmul)
    kernels, (warning,) = checked_kernels(Kernels(attention, right), architecture, FLOAT32)
    assert kernels == Kernels(blocked_attention, right)
    assert why in warning


@pytest.mark.ci
@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_the_fused_kernels_pass_the_check_when_interpreted(architecture, platform):
    bfloat16 = jnp.dtype("bfloat16")
    interpreted = Kernels(*(functools.partial(kernel, interpret=True) for kernel in fused_kernels(platform, bfloat16)))
    assert checked_kernels(interpreted, architecture, bfloat16) == (interpreted, [])


@pytest.mark.accelerator
@pytest.mark.parametrize("dtype", [FLOAT32, jnp.dtype("bfloat16")])
def test_this_devices_kernels_pass_the_check(architecture, dtype):
    fused = fused_kernels(jax.default_backend(), dtype)
    assert fused != PORTABLE
    assert checked_kernels(fused, architecture, dtype) == (fused, [])
