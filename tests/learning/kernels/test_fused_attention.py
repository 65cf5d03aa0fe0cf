"""The TPU kernel in Pallas's two interpreters, and the TPU's or the GPU's kernel on a real device."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from hs_jax.learning.kernels.blocked_attention import blocked_attention
from hs_jax.learning.kernels.gpu_attention import gpu_attention
from hs_jax.learning.kernels.tpu_attention import tpu_attention
from tests.support.kernels import (
    TOLERANCE,
    assert_agree,
    assert_close,
    assert_reads_no_empty_block,
    awkward_rows,
    dense_attention,
    in_layers,
    largest_array,
    output_and_gradients,
    random_arrays,
    random_forest,
    random_rows,
    traced,
)
from tests.support.models import mesh_for

BLOCK = 128
INTERPRETED = functools.partial(tpu_attention, block=BLOCK, interpret=True)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "dtype"),
    [
        (4, 2, 16, "float32"),
        pytest.param(2, 1, 128, "bfloat16", marks=pytest.mark.ci),
        pytest.param(1, 1, 32, "float32", marks=pytest.mark.ci),
        pytest.param(9, 3, 64, "bfloat16", marks=pytest.mark.full),
        pytest.param(8, 1, 128, "float32", marks=pytest.mark.full),
        pytest.param(16, 2, 32, "bfloat16", marks=pytest.mark.full),
    ],
)
def test_the_tpu_kernel_equals_portable_and_dense_attention(heads, kv_heads, width, dtype):
    tokens = 6 * BLOCK
    for seed, ends in enumerate(awkward_rows(tokens, BLOCK)):
        arrays = random_arrays(seed, tokens, heads, kv_heads, width, dtype)
        assert_agree(INTERPRETED, blocked_attention, arrays, ends)
        assert_agree(INTERPRETED, dense_attention, arrays, ends)


@pytest.mark.parametrize("tokens", [256, pytest.param(1024, marks=pytest.mark.ci)])
def test_the_tpu_kernel_chooses_a_block_and_bears_large_scores(tokens):
    q, *rest = random_arrays(0, tokens, 1, 1, 16, "float32")
    attend = functools.partial(tpu_attention, interpret=True)
    found, expected = (
        output_and_gradients(function, 50 * q, *rest, random_forest(0, tokens))
        for function in (attend, dense_attention)
    )
    assert_close(found, expected, 1e-4)


def test_a_block_that_does_not_divide_the_row_is_refused():
    q, k, v, _ = random_arrays(0, 384, 1, 1, 16, "float32")
    with pytest.raises(ValueError, match="divides the row"):
        tpu_attention(q, k, v, random_forest(0, 384), block=256)


def test_the_tpu_kernel_never_reads_an_empty_block():
    assert_reads_no_empty_block(INTERPRETED, BLOCK)


@pytest.mark.full
@pytest.mark.parametrize("cores", [1, 2])
def test_the_tpu_kernel_on_a_simulated_tpu(cores, capsys):
    """Fresh memory holds NaN, blocks are copied in and out as on a TPU, and a read out of bounds raises."""
    tpu = pltpu.InterpretParams(
        uninitialized_memory="nan",
        out_of_bounds_reads="raise",
        detect_races=True,
        num_cores_or_threads=cores,
        random_seed=0,
    )
    attend, tokens = functools.partial(tpu_attention, block=BLOCK, interpret=tpu), 4 * BLOCK
    for ends in (random_forest(0, tokens), np.full(tokens, tokens, np.int32)):  # A causal row fills the schedule.
        assert_agree(attend, blocked_attention, random_arrays(0, tokens, 4, 2, 16, "float32"), ends)
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.mark.ci
def test_the_tpu_kernel_in_layers_on_a_mesh(tiny_model):
    mesh = mesh_for(tiny_model, data=2, tensor=2)
    rows = random_rows(4, 384, 4, 2, 16)
    assert_close(in_layers(INTERPRETED, mesh, *rows), in_layers(blocked_attention, mesh, *rows), 1e-5)


@pytest.mark.ci
def test_the_tpu_kernel_lowers_for_a_long_row_without_a_square_array(tiny_model):
    program = traced(tpu_attention, mesh_for(tiny_model, data=2), 65_536).lower(lowering_platforms=("tpu",)).as_text()
    assert set(re.findall(r"tree_attention_(forward|dq|dkv)", program)) == {"forward", "dq", "dkv"}
    assert largest_array(program) < 65_536**2 / 8


@pytest.mark.accelerator
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "width"),
    [(256, 4, 2, 16), (768, 9, 3, 64), (4096, 32, 4, 128), (32_768, 8, 2, 128), (65_536, 4, 1, 128)],
)
def test_the_kernel_of_this_device_equals_portable_attention(tokens, heads, kv_heads, width, dtype):
    attend = {"tpu": tpu_attention, "gpu": gpu_attention}[jax.default_backend()]
    arrays = random_arrays(0, tokens, heads, kv_heads, width, dtype)
    for ends in (random_forest(0, tokens), np.full(tokens, tokens, np.int32)):
        assert_agree(attend, blocked_attention, arrays, ends)
