"""How far this device's kernels are from the truth, values and gradients: `python benchmarks/kernel_errors.py`.

The fused kernel is held against the portable one. Both are also held against a dense form in float32, since the
portable one could be wrong on this device too. A CPU has no fused kernel, so it interprets those of a GPU.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from peers.cases import Case, Figures, run_cases

from hs_jax.learning.kernels.choice import PORTABLE, Kernels, fused_kernels

Kernel = Callable[..., Array]  # Of some floating arrays, and then one of integers.

TOLERANCE = {"bfloat16": 4e-2, "float32": 1e-4}  # Of the worst token. A wrong mask gives about 0.5.
# Tokens, heads, KV heads and their width: Qwen3-1.7B's, the paper's row, Qwen3-4B's and SmolLM2-135M's.
ATTENTION = [(4096, 16, 8, 128), (40_960, 4, 1, 128), (32_768, 32, 8, 128), (768, 9, 3, 64)]
# Rows, experts, outputs and inputs. The matrices are Qwen3-30B-A3B's, with a trainer's rows and with a sampler's.
MATMUL = [(8192, 32, 768, 2048), (128, 32, 2048, 768)]
# A GPU's blocks overhang these shapes, and the widest heads have tiles of their own.
GPU_ATTENTION, GPU_MATMUL = [*ATTENTION, (1280, 6, 2, 80), (1024, 4, 2, 256)], [*MATMUL, (1000, 7, 200, 328)]
SHAPES = {
    "tpu": (ATTENTION, MATMUL),
    "gpu": (GPU_ATTENTION, GPU_MATMUL),
    "cpu": ([(256, 4, 2, 20)], [(250, 8, 24, 40)]),
}
_QUERIES = 256  # That the dense form takes at a time.


def dense_attention(q: Array, k: Array, v: Array, subtree_end: Int[Array, "tokens"]) -> Array:
    @jax.checkpoint
    def attend(inputs: tuple[Array, Array]) -> Array:
        queries, place = inputs
        return jax.nn.dot_product_attention(queries, k, v, mask=(places <= place) & (place < subtree_end))

    places = jnp.arange(len(q))
    return jax.lax.map(attend, (q.reshape(-1, _QUERIES, *q.shape[1:]), places.reshape(-1, _QUERIES, 1))).reshape(
        q.shape
    )


def dense_matmul(x: Array, matrices: Array, sizes: Int[Array, "groups"]) -> Array:
    row, ends = jnp.arange(len(x))[:, None], jnp.cumsum(sizes)
    belongs = (ends - sizes <= row) & (row < ends)
    return jnp.sum(jnp.einsum("ri,goi->rgo", x, matrices) * belongs[..., None], axis=1)


def forests(tokens: int) -> Iterator[Int[np.ndarray, "tokens"]]:
    """One chain, and then random forests of few and of many branches, which end inside blocks and before padding."""
    yield np.full(tokens, tokens, np.int32)
    random = np.random.default_rng(0)
    for branches in (12, 100):
        used = tokens - random.integers(1, tokens // 4)
        starts = np.unique([0, *random.integers(used, size=branches), used])
        depths = [*random.integers(4, size=len(starts) - 1), -1]
        # A stretch hangs below the last one that is less deep, so its subtree ends where another is no deeper.
        ends = [
            starts[next(j for j in range(i + 1, len(starts)) if depths[j] <= depths[i])] for i in range(len(starts) - 1)
        ]
        yield np.concatenate([np.repeat(ends, np.diff(starts)), np.arange(used, tokens) + 1]).astype(np.int32)


def group_sizes(rows: int, groups: int) -> Iterator[Int[np.ndarray, "groups"]]:
    """Even, and then skewed, with empty groups and with rows after the last."""
    yield np.full(groups, rows // groups, np.int32)
    random = np.random.default_rng(0)
    for _ in range(2):
        yield random.multinomial(rows * 7 // 8, random.dirichlet([0.2] * groups)).astype(np.int32)


@functools.partial(jax.jit, static_argnums=0)
def forward_and_backward(kernel: Kernel, arrays: Sequence[Array], integers: Array) -> tuple[Array, ...]:
    """The last of `arrays` is the output's gradient."""
    *inputs, d_out = arrays
    out, backward = jax.vjp(lambda *floats: kernel(*floats, integers), *inputs)
    return out, *backward(d_out)


def worst_error(found: Sequence[Array], expected: Sequence[Array]) -> float:
    """Token by token, so that one wrong token cannot hide in a long row. NaN stays NaN."""
    return float(np.max([_worst_token(a, b) for a, b in zip(found, expected, strict=True)]))


@jax.jit
def _worst_token(found: Array, expected: Array) -> Float[Array, ""]:
    found, expected = (x.astype(jnp.float32).reshape(len(x), -1) for x in (found, expected))
    size = jnp.linalg.norm(expected, axis=1)
    return jnp.max(jnp.linalg.norm(found - expected, axis=1) / (size + size.mean()))


def random_arrays(shapes: Sequence[Sequence[int]], dtype: str) -> list[Array]:
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))) for shape in shapes]


def measure(
    fused: Kernel, portable: Kernel, dense: Kernel, arrays: Sequence[Array], layouts: Iterator[np.ndarray]
) -> Figures:
    errors = []
    for integers in layouts:
        with jax.default_matmul_precision("highest"):
            truth = forward_and_backward(dense, [x.astype(jnp.float32) for x in arrays], integers)
        ours, plain = (forward_and_backward(kernel, arrays, integers) for kernel in (fused, portable))
        errors.append([worst_error(ours, plain), worst_error(ours, truth), worst_error(plain, truth)])
    names, tolerance = ("fused_to_portable", "fused_to_dense", "portable_to_dense"), TOLERANCE[arrays[0].dtype.name]
    figures: Figures = dict(zip(names, np.max(errors, axis=0).tolist(), strict=True))
    return figures if np.max(errors) < tolerance else figures | {"failed": f"The tolerance is {tolerance:g}."}


def attention_errors(fused: Kernel, dtype: str, tokens: int, heads: int, kv_heads: int, width: int) -> Figures:
    arrays = random_arrays([(tokens, count, width) for count in (heads, kv_heads, kv_heads, heads)], dtype)
    return measure(fused, PORTABLE.attention, dense_attention, arrays, forests(tokens))


def matmul_errors(fused: Kernel, dtype: str, rows: int, groups: int, outputs: int, inputs: int) -> Figures:
    arrays = random_arrays([(rows, inputs), (groups, outputs, inputs), (rows, outputs)], dtype)
    return measure(fused, PORTABLE.grouped_matmul, dense_matmul, arrays, group_sizes(rows, groups))


def kernels_to_check(platform: str, dtype: str) -> Kernels:
    if platform != "cpu":
        return fused_kernels(platform, jnp.dtype(dtype))
    return Kernels(*(functools.partial(kernel, interpret=True) for kernel in fused_kernels("gpu", jnp.dtype(dtype))))


def cases() -> Iterator[Case]:
    device = jax.devices()[0]
    attention_shapes, matmul_shapes = SHAPES[device.platform]
    checks = {"attention": (attention_errors, attention_shapes), "grouped_matmul": (matmul_errors, matmul_shapes)}
    for dtype in TOLERANCE:
        fused = kernels_to_check(device.platform, dtype)
        for kernel, (errors, shapes) in checks.items():
            for shape in shapes:
                names = {"device": device.device_kind, "kernel": kernel, "dtype": dtype, "shape": shape}
                yield Case(names, functools.partial(errors, getattr(fused, kernel), dtype, *shape))


if __name__ == "__main__":
    run_cases(cases())
