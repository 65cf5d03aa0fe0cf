"""The readers of the paged cache, against dense attention. The GPU's kernel runs in the Pallas interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.sampler.attention import Cache, Rows
from hs_jax.learning.sampler.gpu_reader import GpuReader
from hs_jax.learning.sampler.kernels import SamplerKernels, checked_kernels, configured_kernels
from hs_jax.learning.sampler.pages import BLANK_PAGE, PAGE_TOKENS
from hs_jax.learning.sampler.portable_reader import PortableReader

READERS = {
    "gpu": GpuReader(interpret=True),
    "cpu": configured_kernels("cpu", jnp.dtype("float32"), deterministic=False, fused=True).reader,
    "portable": PortableReader(),
}
ROWS, TABLE_WIDTH, KV_HEADS = 8, 24, 2


def random_rows(random, span):
    """On shuffled pages. Some rows share a prefix, one fills its table, and the last two are padding."""
    table = 1 + random.permutation(ROWS * TABLE_WIDTH).reshape(ROWS, -1)
    ends = np.array([1, PAGE_TOKENS + 1, TABLE_WIDTH * PAGE_TOKENS, *random.integers(2, TABLE_WIDTH * PAGE_TOKENS, 3)])
    positions = np.full((ROWS, span), -1)
    for row, end in enumerate(ends):
        length = min(random.integers(1, span + 1), end)
        positions[row, :length] = np.arange(end - length, end)
        shared = random.integers((min(end, ends[row - 1]) - 1) // PAGE_TOKENS + 1)
        table[row, :shared] = table[row - 1, :shared]
        table[row, -(-end // PAGE_TOKENS) :] = BLANK_PAGE
    return Rows(table.astype(np.int32), positions.astype(np.int32))


def dense_attention(rows, cache, q):
    keys, values = (
        np.asarray(pages, float)[rows.page_table].swapaxes(1, 2).reshape(ROWS, KV_HEADS, -1, q.shape[-1])
        for pages in cache
    )
    positions = rows.positions.repeat(q.shape[2] // rows.positions.shape[1], axis=1)[:, None, :, None]
    scores = np.asarray(q, float) @ keys.swapaxes(2, 3) / q.shape[-1] ** 0.5
    weights = np.exp(scores) * (np.arange(keys.shape[2]) <= positions.clip(0))
    return weights @ values / weights.sum(axis=-1, keepdims=True), np.broadcast_to(positions[..., 0] >= 0, q.shape[:3])


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("span", "group", "width", "dtype"),
    [
        (1, 1, 6, "float32"),
        (32, 5, 24, "bfloat16"),
        pytest.param(1, 4, 128, "bfloat16", marks=pytest.mark.ci),
        pytest.param(32, 3, 80, "float32", marks=pytest.mark.ci),
    ],
)
def test_a_reader_gives_dense_attention_on_random_page_tables(reader, span, group, width, dtype):
    reader, tolerance = READERS[reader], {"float32": 1e-5, "bfloat16": 1e-2}[dtype]
    read = jax.jit(lambda rows, cache, q: reader.read(reader.plan(rows), cache, q))
    for seed in range(3):
        random = np.random.default_rng(seed)
        rows, pages = random_rows(random, span), (1 + ROWS * TABLE_WIDTH, KV_HEADS, PAGE_TOKENS, width)
        cache = Cache(*(jnp.asarray(random.normal(size=pages), dtype) for _ in Cache._fields))
        q = jnp.asarray(random.normal(size=(ROWS, KV_HEADS, span * group, width)), dtype)
        (expected, real), found = dense_attention(rows, cache, q), np.asarray(read(rows, cache, q), float)
        errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
        assert errors[real].max() < tolerance


class IgnoresThePageTable(GpuReader):
    def plan(self, rows):
        return rows._replace(page_table=jnp.sort(rows.page_table))


@pytest.mark.parametrize(
    ("reader", "problem"),
    [(GpuReader(interpret=True), ""), (IgnoresThePageTable(interpret=True), "differs"), (GpuReader(), "does not run")],
)
def test_a_kernel_that_is_wrong_or_cannot_run_gives_way_with_a_warning(tiny_model, reader, problem):
    kernels, warnings = checked_kernels(SamplerKernels(reader), read_architecture(tiny_model), jnp.dtype("float32"))
    assert type(kernels.reader) is (PortableReader if problem else GpuReader)
    assert [problem in warning for warning in warnings] == [True] * bool(problem)


@pytest.mark.parametrize(("fused", "expected"), [(True, GpuReader), (False, PortableReader)])
def test_a_gpu_gets_the_kernel_unless_portable_ones_are_asked_for(fused, expected):
    assert type(configured_kernels("gpu", jnp.dtype("bfloat16"), False, fused).reader) is expected
