"""The GPU's grouped matmul in Pallas's interpreter, and as it is lowered for a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hs_jax.learning.kernels import gpu_tiles
from hs_jax.learning.kernels.gpu_matmul import gpu_matmul
from hs_jax.learning.kernels.gpu_tiles import MatmulTile, MatmulTiles
from hs_jax.learning.model.architecture import Experts
from hs_jax.learning.model.experts import mixture_of_experts
from tests.support.kernels import assert_close, described_gpus, device_mesh, largest_array, output_and_gradients

TOLERANCE = {"float32": 1e-5, "bfloat16": 2**-7}  # In bfloat16, one rounding of the result.


def interpreted(*tiles):
    return functools.partial(gpu_matmul, tiles=MatmulTiles(*map(MatmulTile._make, tiles)), interpret=True)


SMALL = interpreted((16, 32, 16, 4, 1), (32, 16, 16, 4, 1))


def dense_matmul(x, matrices, sizes):
    row, ends = jnp.arange(len(x))[:, None], jnp.cumsum(sizes)
    belongs = (ends - sizes <= row) & (row < ends)
    return jnp.einsum("rg,ri,goi->ro", *(a.astype(jnp.float32) for a in (belongs, x, matrices))).astype(x.dtype)


def random_arrays(rows, groups, outputs, inputs, dtype):
    """Inputs, matrices and the gradient of the output."""
    random, shapes = np.random.default_rng(0), [(rows, inputs), (groups, outputs, inputs), (rows, outputs)]
    return [random.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes]


def assert_equals_dense(matmul, rows, groups, outputs, inputs, dtype):
    """With empty runs, with rows after the last, with no run at all, and with one that has every row."""
    arrays, random = random_arrays(rows, groups, outputs, inputs, dtype), np.random.default_rng(0)
    skewed = [random.multinomial(rows, random.dirichlet([0.4] * (groups + 1)))[:groups] for _ in range(12)]
    for sizes in np.array([*skewed, [0] * groups, [rows // groups] * groups, *rows * np.eye(groups)], np.int32):
        found, expected = (output_and_gradients(function, *arrays, sizes) for function in (matmul, dense_matmul))
        assert [x.dtype for x in found] == [x.dtype for x in arrays]
        assert_close(found, expected, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("rows", "groups", "outputs", "inputs", "dtype"),
    [
        (100, 5, 40, 52, "float32"),
        (128, 4, 64, 32, "bfloat16"),
        (3, 8, 5, 7, "float32"),
        pytest.param(33, 1, 33, 17, "bfloat16", marks=pytest.mark.full),
    ],
)
def test_values_and_gradients_equal_a_dense_matmul(rows, groups, outputs, inputs, dtype):
    assert_equals_dense(SMALL, rows, groups, outputs, inputs, dtype)


@pytest.mark.full
@pytest.mark.parametrize("key", gpu_tiles.MATMUL, ids=str)
def test_every_line_of_the_table_equals_a_dense_matmul(key):
    assert_equals_dense(interpreted(*gpu_tiles.MATMUL[key]), 700, 3, 272, 300, key[1])


def test_the_weight_gradient_is_summed_in_float32():
    """In bfloat16, 256 + 1 is 256. Each step of the sum adds 1 here."""
    x, matrices = jnp.zeros((496, 16), jnp.bfloat16).at[::16].set(1).at[0].set(16), jnp.ones((1, 16, 16), jnp.bfloat16)
    *_, d_matrices = output_and_gradients(SMALL, x, matrices, x, np.array([496], np.int32))
    assert (d_matrices == 256 + 30).all()


def test_rows_after_the_last_run_and_the_matrix_of_an_empty_one_are_never_read():
    x, matrices, d_out = random_arrays(100, 5, 40, 52, "float32")
    sizes = np.array([20, 0, 7, 0, 50], np.int32)
    expected = output_and_gradients(dense_matmul, x, matrices, d_out, sizes)
    x, matrices, d_out = (array.copy() for array in (x, matrices, d_out))
    x[77:] = d_out[77:] = matrices[sizes == 0] = np.nan
    assert_close(output_and_gradients(SMALL, x, matrices, d_out, sizes), expected, 1e-5)


@pytest.mark.ci
def test_experts_on_a_mesh_get_the_gradients_of_one_device():
    random = np.random.default_rng(0)
    shapes = {"router": (8, 32), "gate": (8, 24, 32), "up": (8, 24, 32), "down": (8, 32, 24)}
    weights = {name: random.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    x, experts = random.normal(size=(2, 48, 32)).astype(np.float32), Experts(count=8, per_token=2, renormalise=True)

    def gradients(matmul, mesh):
        def loss(x, weights):
            return jnp.square(mixture_of_experts(x, weights, experts, mesh, matmul)[0]).sum()

        return jax.tree.leaves(jax.jit(jax.grad(jax.checkpoint(loss), argnums=(0, 1)))(x, weights))

    found = gradients(SMALL, device_mesh(expert=2, tensor=2))
    assert_close(found, gradients(dense_matmul, device_mesh()), 1e-5)


def test_it_lowers_with_no_copy_of_a_matrix_and_no_loop():
    shapes = [(4096, 2048), (128, 768, 2048), (4096, 768)]
    arrays = [*(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes), jax.ShapeDtypeStruct((128,), jnp.int32)]
    with jax.sharding.use_abstract_mesh(described_gpus()):
        program = output_and_gradients.trace(gpu_matmul, *arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"grouped_matmul_(forward|dx|dw)", program)) == {"forward", "dx", "dw"}
    assert largest_array(program) == 128 * 768 * 2048
    assert "stablehlo.while" not in program
