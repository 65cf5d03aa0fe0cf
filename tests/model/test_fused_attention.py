"""The TPU kernel in Pallas's two interpreters, the GPU path as far as a CPU can follow it, and both on real devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental.pallas import tpu as pltpu

from hs_jax.model.blocked_attention import blocked_attention
from hs_jax.model.gpu_attention import MAX_FUSED_TOKENS, gpu_attention, masked_attention
from hs_jax.model.tpu_attention import tpu_attention
from hs_jax.model.tree_attention import tree_attention
from tests.support.models import mesh_for

BLOCK = 128
INTERPRETED = functools.partial(tpu_attention, block=BLOCK, interpret=True)
TOLERANCE = {"float32": 1e-5, "bfloat16": 2e-2}


def random_forest(seed, tokens):
    """Branches of about a twelfth of the row, then padding that sees only itself."""
    random = np.random.default_rng(seed)
    used = tokens - random.integers(1, tokens // 4)
    ends, path = np.arange(1, tokens + 1, dtype=np.int32), []
    for token in range(used):
        if path and random.random() < 12 / tokens:
            kept = random.integers(len(path)) if random.random() < 0.8 else 0
            ends[path[kept:]], path = token, path[:kept]
        path.append(token)
    ends[path] = used
    return ends


def random_arrays(seed, tokens, heads, kv_heads, width, dtype):
    """Queries, keys, values and the gradient of the output."""
    random = np.random.default_rng(seed)
    shapes = [(tokens, count, width) for count in (heads, kv_heads, kv_heads, heads)]
    return [random.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes]


def visibility(ends):
    query, key = jnp.indices((len(ends), len(ends)))
    return (key <= query) & (query < ends)


def dense_attention(q, k, v, ends):
    wide = (x.astype(jnp.float32) for x in (q, k, v))
    return jax.nn.dot_product_attention(*wide, mask=visibility(ends)).astype(q.dtype)


@functools.partial(jax.jit, static_argnums=0)
def output_and_gradients(attend, q, k, v, d_out, ends):
    out, vjp = jax.vjp(lambda *qkv: attend(*qkv, ends), q, k, v)
    return out, *vjp(d_out)


def assert_agree(attend, reference, arrays, ends):
    """Token by token, so that one wrong token cannot hide in a long row."""
    results = (output_and_gradients(function, *arrays, ends) for function in (attend, reference))
    for name, found, expected in zip(("out", "d_q", "d_k", "d_v"), *results, strict=True):
        assert found.dtype == expected.dtype
        found, expected = (np.asarray(x, np.float32).reshape(len(x), -1) for x in (found, expected))
        size = np.linalg.norm(expected, axis=1)
        error = np.linalg.norm(found - expected, axis=1) / (size + size.mean())
        assert error.max() < TOLERANCE[arrays[0].dtype.name], f"{name} of token {error.argmax()}"


def in_layers(attend_row, mesh, q, k, v, ends):
    """Gradients as the trainer takes them: through a rematerialised scan and a shard_map."""

    def loss(q, k, v):
        layer = jax.checkpoint(lambda x, _: (tree_attention(x, k, v, ends, mesh, attend_row), None))
        return jnp.square(jax.lax.scan(layer, q, length=2)[0].astype(jnp.float32)).sum()

    return jax.grad(loss, argnums=(0, 1, 2))(q, k, v)


def lowered(attend_row, platform, mesh, tokens, dtype="bfloat16", width=128):
    q, k = (jax.ShapeDtypeStruct((2, tokens, heads, width), dtype) for heads in (8, 2))
    ends = jax.ShapeDtypeStruct((2, tokens), jnp.int32)
    traced = jax.jit(functools.partial(in_layers, attend_row, mesh)).trace(q, k, k, ends)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def largest_array(program):
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", program))
    return max(np.prod([int(length) for length in shape.split("x")[:-1]]) for shape in shapes)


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
    causal, padding = np.full(tokens, tokens, np.int32), np.arange(1, tokens + 1, dtype=np.int32)
    # Trees that end just before, on and just after the edge of a block.
    edges = np.array([BLOCK - 1, 2 * BLOCK, 4 * BLOCK + 1, tokens], np.int32)
    rows = [causal, np.repeat(edges, np.diff(edges, prepend=0)), np.where(padding == 1, tokens, padding)]
    for seed, ends in enumerate(rows + [random_forest(seed, tokens) for seed in range(3)]):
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
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max(), equal_nan=False)


def test_a_block_that_does_not_divide_the_row_is_refused():
    q, k, v, _ = random_arrays(0, 384, 1, 1, 16, "float32")
    with pytest.raises(ValueError, match="divides the row"):
        tpu_attention(q, k, v, random_forest(0, 384), block=256)


@pytest.mark.parametrize("poisoned", range(6))
def test_the_tpu_kernel_never_reads_an_empty_block(poisoned):
    """NaN spreads through every pair of blocks that is computed, even if it is then masked."""
    ends = np.repeat(np.array([5, 3, 3, 4, 5, 6], np.int32) * BLOCK, BLOCK)  # A root with three branches; a lone tree.
    seen = np.asarray(visibility(ends)).reshape(6, BLOCK, 6, BLOCK).any(axis=(1, 3))
    q, k, v, d_out = random_arrays(0, 6 * BLOCK, 4, 2, 16, "float32")

    def poison(x):
        return np.where(np.arange(len(x))[:, None, None] // BLOCK == poisoned, np.nan, x)

    def spoilt(x):
        return np.isnan(x).reshape(6, -1).any(axis=1).tolist()

    out, d_q, _, _ = output_and_gradients(INTERPRETED, q, k, poison(v), d_out, ends)
    assert spoilt(out) == spoilt(d_q) == seen[:, poisoned].tolist()
    _, _, d_k, d_v = output_and_gradients(INTERPRETED, q, k, v, poison(d_out), ends)
    assert spoilt(d_k) == spoilt(d_v) == seen[poisoned].tolist()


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
    rows = [(*random_arrays(seed, 384, 4, 2, 16, "float32")[:3], random_forest(seed, 384)) for seed in range(4)]
    found, expected = (
        jax.jit(functools.partial(in_layers, attend, mesh))(*map(np.stack, zip(*rows, strict=True)))
        for attend in (INTERPRETED, blocked_attention)
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max(), equal_nan=False)


def test_the_tpu_kernel_lowers_for_a_long_row_without_a_square_array(tiny_model):
    program = lowered(tpu_attention, "tpu", mesh_for(tiny_model, data=2), 65_536)
    assert set(re.findall(r"tree_attention_(forward|dq|dkv)", program)) == {"forward", "dq", "dkv"}
    assert largest_array(program) < 65_536**2 / 8


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.ci)])
def test_the_mask_for_cudnn_equals_portable_attention(dtype):
    attend = functools.partial(masked_attention, implementation="xla")
    for seed in range(3):
        arrays = random_arrays(seed, 6 * BLOCK, 4, 2, 16, dtype)
        assert_agree(attend, blocked_attention, arrays, random_forest(seed, 6 * BLOCK))


def test_the_gpu_path_lowers_to_cudnn(tiny_model, monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91_200)  # It asks the library.
    program = lowered(gpu_attention, "cuda", mesh_for(tiny_model, data=2, tensor=2), MAX_FUSED_TOKENS)
    calls = set(re.findall(r"__cudnn\$(\w+)", program))
    assert calls == {"fmhaScaleBiasSoftmax", "fmhaScaleBiasSoftmaxBackward"}
    assert largest_array(program) <= 4 * MAX_FUSED_TOKENS**2  # One bias a device, for all heads and layers.


@pytest.mark.parametrize(
    ("tokens", "dtype", "width"), [(65_536, "bfloat16", 128), (32_768, "float32", 128), (32_768, "bfloat16", 20)]
)
def test_the_gpu_path_lowers_to_blocks_where_cudnn_does_not_suit(tiny_model, tokens, dtype, width):
    program = lowered(gpu_attention, "cuda", mesh_for(tiny_model, data=2), tokens, dtype, width)
    assert "__cudnn" not in program
    assert largest_array(program) < tokens**2 / 2


@pytest.mark.accelerator
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "width"),
    [(256, 4, 2, 16), (768, 9, 3, 64), (4096, 32, 4, 128), (MAX_FUSED_TOKENS, 8, 2, 128), (65_536, 4, 1, 128)],
)
def test_the_kernel_of_this_device_equals_portable_attention(tokens, heads, kv_heads, width, dtype):
    attend = {"tpu": tpu_attention, "gpu": gpu_attention}[jax.default_backend()]
    arrays = random_arrays(0, tokens, heads, kv_heads, width, dtype)
    for ends in (random_forest(0, tokens), np.full(tokens, tokens, np.int32)):
        assert_agree(attend, blocked_attention, arrays, ends)
