"""Inputs for the attention kernels and the grouped matmuls, their dense forms, and how results are compared."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from hs_jax.learning.kernels.tree_attention import tree_attention
from hs_jax.learning.model.sharding import AXES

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


def awkward_rows(tokens, block):
    """A chain; trees that end just before, on and just after the edge of a block; a root with only leaves; forests."""
    edges, leaves = np.array([block - 1, 2 * block, 4 * block + 1, tokens]), np.arange(1, tokens + 1)
    rows = [np.full(tokens, tokens), np.repeat(edges, np.diff(edges, prepend=0)), np.where(leaves == 1, tokens, leaves)]
    return np.array(rows + [random_forest(seed, tokens) for seed in range(3)], np.int32)


def random_arrays(seed, tokens, heads, kv_heads, width, dtype):
    """Queries, keys, values and the gradient of the output."""
    random = np.random.default_rng(seed)
    shapes = [(tokens, count, width) for count in (heads, kv_heads, kv_heads, heads)]
    return [random.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes]


def random_rows(rows, tokens, heads, kv_heads, width):
    """Queries, keys, values and subtree_end."""
    arrays = [random_arrays(seed, tokens, heads, kv_heads, width, "float32")[:3] for seed in range(rows)]
    return [*map(np.stack, zip(*arrays, strict=True)), np.stack([random_forest(seed, tokens) for seed in range(rows)])]


def visibility(ends):
    query, key = jnp.indices((len(ends), len(ends)))
    return (key <= query) & (query < ends)


def dense_attention(q, k, v, ends):
    wide = (x.astype(jnp.float32) for x in (q, k, v))
    return jax.nn.dot_product_attention(*wide, mask=visibility(ends)).astype(q.dtype)


@functools.partial(jax.jit, static_argnums=0)
def output_and_gradients(kernel, *arrays):
    """`arrays` end with the output's gradient and the kernel's integers."""
    *inputs, d_out, integers = arrays
    out, vjp = jax.vjp(lambda *floats: kernel(*floats, integers), *inputs)
    return out, *vjp(d_out)


def assert_agree(attend, reference, arrays, ends):
    """Token by token, so that one wrong token cannot hide in a long row."""
    results = (output_and_gradients(function, *arrays, ends) for function in (attend, reference))
    for name, found, expected in zip(("out", "d_q", "d_k", "d_v"), *results, strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        found, expected = (np.asarray(x, np.float32).reshape(len(x), -1) for x in (found, expected))
        size = np.linalg.norm(expected, axis=1)
        error = np.linalg.norm(found - expected, axis=1) / (size + size.mean())
        assert error.max() < TOLERANCE[arrays[0].dtype.name], f"{name} of token {error.argmax()}"


def assert_close(found, expected, tolerance):
    """Relative to each array's largest entry."""
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = (np.asarray(x, np.float32) for x in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max(), equal_nan=False)


def assert_reads_no_empty_block(attend, block):
    """NaN spreads through every pair of blocks that is computed, even if it is then masked."""
    ends = np.repeat(np.array([5, 3, 3, 4, 5, 6], np.int32) * block, block)  # A root with three branches; a lone tree.
    seen = np.asarray(visibility(ends)).reshape(6, block, 6, block).any(axis=(1, 3))
    q, k, v, d_out = random_arrays(0, 6 * block, 4, 2, 16, "float32")

    def spoilt(x):
        return np.isnan(x).reshape(6, -1).any(axis=1).tolist()

    for poisoned in range(6):
        poison = np.where(np.arange(6 * block) // block == poisoned, np.nan, 0).astype(np.float32)[:, None, None]
        out, d_q, _, _ = output_and_gradients(attend, q, k, v + poison, d_out, ends)
        assert spoilt(out) == spoilt(d_q) == seen[:, poisoned].tolist()
        _, _, d_k, d_v = output_and_gradients(attend, q, k, v, d_out + poison, ends)
        assert spoilt(d_k) == spoilt(d_v) == seen[poisoned].tolist()


@functools.partial(jax.jit, static_argnums=(0, 1))
def in_layers(attend_row, mesh, q, k, v, ends):
    """Gradients as the trainer takes them: through a rematerialised scan and a shard_map."""

    def loss(q, k, v):
        layer = jax.checkpoint(lambda x, _: (tree_attention(x, k, v, ends, mesh, attend_row), None))
        return jnp.square(jax.lax.scan(layer, q, length=2)[0].astype(jnp.float32)).sum()

    return jax.grad(loss, argnums=(0, 1, 2))(q, k, v)


def traced(attend_row, mesh, tokens, dtype="bfloat16", width=128):
    q, k = (jax.ShapeDtypeStruct((2, tokens, heads, width), dtype) for heads in (8, 2))
    return in_layers.trace(attend_row, mesh, q, k, k, jax.ShapeDtypeStruct((2, tokens), jnp.int32))


def device_mesh(**axes):
    return jax.make_mesh(tuple(axes.get(axis, 1) for axis in AXES), AXES, (AxisType.Auto,) * len(AXES))


def described_gpus(kind="NVIDIA H100 80GB HBM3", **axes):
    """A mesh to trace and lower for. Newer versions of JAX lower a Triton kernel only for a GPU that they know."""
    sizes, device = tuple(axes.get(axis, 1) for axis in AXES), AbstractDevice(kind, None, "gpu")
    return AbstractMesh(sizes, AXES, (AxisType.Auto,) * len(AXES), abstract_device=device)


def largest_array(program):
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", program))
    return max(np.prod([int(length) for length in shape.split("x")[:-1]]) for shape in shapes)
