"""The GPU's attention kernels in Pallas's interpreter, and as they are lowered for a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import print_saved_residuals

from hs_jax.learning.kernels import gpu_tiles
from hs_jax.learning.kernels.gpu_attention import gpu_attention
from hs_jax.learning.kernels.gpu_tiles import AttentionTile, AttentionTiles
from tests.support.kernels import (
    assert_agree,
    assert_close,
    assert_reads_no_empty_block,
    awkward_rows,
    dense_attention,
    described_gpus,
    device_mesh,
    in_layers,
    largest_array,
    output_and_gradients,
    random_arrays,
    random_forest,
    random_rows,
    traced,
)

ci, full = pytest.mark.ci, pytest.mark.full


def interpreted(*tiles):
    """Each tile begins with the tokens that a program owns, and those that it reads at a time."""
    chosen = AttentionTiles(*(AttentionTile(*tile[:2], warps=4, stages=1) for tile in tiles))
    return functools.partial(gpu_attention, tiles=chosen, interpret=True)


SMALL = interpreted((32, 16), (16, 32), (32, 16))


@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "width", "dtype"),
    [
        (192, 4, 2, 16, "float32"),
        (171, 3, 1, 20, "bfloat16"),
        pytest.param(171, 1, 1, 8, "float32", marks=ci),
        pytest.param(256, 9, 3, 64, "bfloat16", marks=full),
        pytest.param(512, 8, 1, 80, "float32", marks=full),
        pytest.param(256, 2, 2, 160, "float32", marks=full),
    ],
)
def test_values_and_gradients_equal_dense_attention(tokens, heads, kv_heads, width, dtype):
    for seed, ends in enumerate([*awkward_rows(tokens, 32), *(random_forest(seed, tokens) for seed in range(3, 12))]):
        assert_agree(SMALL, dense_attention, random_arrays(seed, tokens, heads, kv_heads, width, dtype), ends)


@full
@pytest.mark.parametrize("key", gpu_tiles.ATTENTION, ids=str)
def test_every_line_of_the_table_equals_dense_attention(key):
    (_, dtype, width), attend = key, interpreted(*gpu_tiles.ATTENTION[key])
    for seed, ends in enumerate(awkward_rows(768, 128)):
        assert_agree(attend, dense_attention, random_arrays(seed, 768, 4, 2, width, dtype), ends)


def test_large_scores_do_not_overflow():
    """Not even those of the keys that a query does not see, which its normaliser does not bound."""
    (q, *rest), ends = random_arrays(0, 192, 4, 2, 16, "float32"), random_forest(0, 192)
    found, expected = (output_and_gradients(attend, 50 * q, *rest, ends) for attend in (SMALL, dense_attention))
    assert_close(found, expected, 1e-4)


def test_an_empty_block_is_never_read():
    assert_reads_no_empty_block(SMALL, 32)


def test_rows_can_be_mapped_over():
    q, k, v, ends = random_rows(3, 96, 4, 2, 16)
    found, expected = (output_and_gradients(jax.vmap(attend), q, k, v, q, ends) for attend in (SMALL, dense_attention))
    assert_close(found, expected, 1e-5)


@ci
@pytest.mark.parametrize("axes", [{"sequence": 4}, {"data": 2, "sequence": 2, "tensor": 2}], ids=str)
def test_gradients_through_layers_on_a_mesh_equal_those_of_one_device(axes):
    rows = random_rows(2, 128, 4, 2, 16)
    found = in_layers(SMALL, device_mesh(**axes), *rows)
    assert_close(found, in_layers(dense_attention, device_mesh(), *rows), 1e-5)


def test_a_policy_that_keeps_attention_keeps_the_output_and_the_normaliser(capsys):
    q, k, v, _ = random_arrays(0, 64, 4, 2, 16, "float32")
    kept = jax.checkpoint(SMALL, policy=jax.checkpoint_policies.save_only_these_names("attention"))
    print_saved_residuals(kept, q, k, v, random_forest(0, 64))
    computed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "argument" not in line]
    assert sorted(computed) == ["f32[4,64]", "f32[64,4,16]"]


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 128), pytest.param("float32", 20, marks=ci)])
def test_a_long_row_lowers_with_no_square_array_and_no_loop_but_the_layers(dtype, width):
    program = traced(gpu_attention, described_gpus(data=2, sequence=2), 65_536, dtype, width)
    program = program.lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"tree_attention_(forward|dq|dkv)", program)) == {"forward", "dq", "dkv"}
    assert largest_array(program) < 65_536**2 / 8
    assert program.count("stablehlo.while") == 2


@pytest.mark.parametrize(
    ("kind", "dtype", "width", "line"),
    [
        ("NVIDIA A100-SXM4-80GB", "bfloat16", 128, ("sm80", "bfloat16", 128)),
        ("NVIDIA H200", "bfloat16", 64, ("sm90", "bfloat16", 128)),
        ("NVIDIA GB200", "bfloat16", 128, ("sm100", "bfloat16", 128)),
        ("NVIDIA RTX A1000", "bfloat16", 128, ("any", "bfloat16", 128)),
        ("NVIDIA H100 PCIe", "bfloat16", 192, ("sm90", "bfloat16", 256)),
        ("NVIDIA A100 80GB PCIe", "bfloat16", 192, ("any", "bfloat16", 256)),
        ("NVIDIA H100 PCIe", "float32", 256, ("any", "float32", 256)),
    ],
)
def test_tiles_are_those_of_the_meshs_gpu_or_else_those_that_fit_any(monkeypatch, kind, dtype, width, line):
    tiles = ((1, 2, 3, 4),) * 3
    monkeypatch.setitem(gpu_tiles.ATTENTION, line, tiles)
    with jax.sharding.use_abstract_mesh(described_gpus(kind)):
        assert gpu_tiles.attention_tiles(jnp.dtype(dtype), width) == tiles


def test_a_head_that_is_too_wide_is_refused():
    x = jnp.zeros((256, 1, 512))
    with pytest.raises(NotImplementedError, match="width 512 in float32"):
        gpu_attention(x, x, x, np.full(256, 256))
