"""Which implementation computes attention and grouped matmuls, and the check that a fused one is right."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hs_jax.core.settings import ModelSettings
from hs_jax.learning.kernels.blocked_attention import blocked_attention
from hs_jax.learning.kernels.tree_attention import RowAttention
from hs_jax.learning.model.architecture import Architecture
from hs_jax.learning.model.decoder import compute_dtype
from hs_jax.learning.model.grouped_matmul import GroupedMatmul, megablox_matmul, tiled_matmul

_TOLERANCE = {"float32": 1e-3, "bfloat16": 3e-2}  # Of the relative error. A wrong mask gives about 1.


class Kernels(NamedTuple):
    attention: RowAttention = blocked_attention
    grouped_matmul: GroupedMatmul = tiled_matmul


PORTABLE = Kernels()


def configured_kernels(settings: ModelSettings, platform: str) -> Kernels:
    return fused_kernels(platform, compute_dtype(settings.dtype, platform)) if settings.kernels == "fused" else PORTABLE


def fused_kernels(platform: str, dtype: jnp.dtype) -> Kernels:
    """Imported on demand, since Pallas takes a second. A GPU's kernels choose their tiles by the mesh's device."""
    if platform == "tpu":
        from hs_jax.learning.kernels.tpu_attention import tpu_attention

        # megablox has no setting for full float32 precision.
        return Kernels(tpu_attention, megablox_matmul if dtype == jnp.bfloat16 else tiled_matmul)
    if platform == "gpu":
        from hs_jax.learning.kernels.gpu_attention import gpu_attention
        from hs_jax.learning.kernels.gpu_matmul import gpu_matmul

        return Kernels(gpu_attention, gpu_matmul)
    return PORTABLE


def checked_kernels(fused: Kernels, architecture: Architecture, dtype: jnp.dtype) -> tuple[Kernels, list[str]]:
    """Those of `fused` that agree with the portable ones on a small input, and a warning for each of the others."""
    kernels, warnings = fused, []
    examples = {"attention": _attention_example, "grouped_matmul": _matmul_example}
    for name in ["attention", *(["grouped_matmul"] if architecture.experts else [])]:
        candidate, portable = getattr(fused, name), getattr(PORTABLE, name)
        if candidate is portable:
            continue
        if problem := _disagreement(candidate, portable, *examples[name](architecture), dtype):
            kernels = kernels._replace(**{name: portable})
            warnings.append(f"The fused {name.replace('_', ' ')} kernel {problem}. The slower, portable one is used.")
    return kernels, warnings


def _disagreement(
    candidate: Callable[..., Array],
    portable: Callable[..., Array],
    shapes: list[tuple[int, ...]],
    integers: np.ndarray,
    dtype: jnp.dtype,
) -> str:
    random = np.random.default_rng(0)
    inputs = [jnp.asarray(random.normal(size=shape), dtype) for shape in shapes]

    def value_and_gradients(kernel: Callable[..., Array]) -> list[np.ndarray]:
        @jax.jit
        def both(inputs: list[Array], integers: Array) -> tuple[Array, ...]:
            out, backward = jax.vjp(lambda *floats: kernel(*floats, integers), *inputs)
            return out, *backward(jax.random.normal(jax.random.key(0), out.shape, out.dtype))

        return [np.asarray(array, np.float32) for array in both(inputs, integers)]

    try:
        found = value_and_gradients(candidate)
    except Exception as error:  # Such as a chip that is too old.
        return f"does not run here ({type(error).__name__}: {str(error).strip()[:200]})"
    pairs = zip(found, value_and_gradients(portable), strict=True)
    worst = np.max([np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs])
    return "" if worst < _TOLERANCE[dtype.name] else f"differs from the portable one by {worst:.1e}"


def _attention_example(a: Architecture) -> tuple[list[tuple[int, ...]], np.ndarray]:
    """A trunk with two branches, a second tree and padding, with ends inside blocks and a block that is empty."""
    ends = np.concatenate([np.repeat([1000, 600, 1000, 1500], [300, 300, 400, 500]), np.arange(1501, 1537)])
    return [(len(ends), heads, a.head_width) for heads in (a.heads, a.kv_heads, a.kv_heads)], ends.astype(np.int32)


def _matmul_example(a: Architecture) -> tuple[list[tuple[int, ...]], np.ndarray]:
    """An empty run, and rows after the last."""
    return [(1024, a.width), (4, a.mlp_width, a.width)], np.array([100, 0, 600, 200], np.int32)
