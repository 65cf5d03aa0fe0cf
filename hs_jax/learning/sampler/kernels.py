"""Which implementation reads the cache and runs the experts, and the check that a fused one is right."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hs_jax.learning.kernels import choice as model_kernels
from hs_jax.learning.model.architecture import Architecture
from hs_jax.learning.model.grouped_matmul import GroupedMatmul, tiled_matmul
from hs_jax.learning.sampler.attention import Cache, Reader, Rows
from hs_jax.learning.sampler.pages import PAGE_TOKENS
from hs_jax.learning.sampler.portable_reader import PortableReader
from hs_jax.learning.sampler.shapes import RUN_TOKENS

_TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}  # Of a row's relative error. TF32 gives 1e-3, a wrong page about 1.


class SamplerKernels(NamedTuple):
    reader: Reader
    grouped_matmul: GroupedMatmul = tiled_matmul


def configured_kernels(platform: str, dtype: jnp.dtype, deterministic: bool, fused: bool) -> SamplerKernels:
    if platform == "cpu":  # Tiles mean more, smaller products, which suit only a CPU.
        return SamplerKernels(PortableReader(tile=1 if deterministic else 8, wave=1))
    if platform != "gpu" or not fused:
        return SamplerKernels(PortableReader())
    from hs_jax.learning.sampler.gpu_reader import GpuReader  # Pallas takes a second to import.

    return SamplerKernels(GpuReader(), model_kernels.fused_kernels(platform, dtype).grouped_matmul)


def checked_kernels(
    fused: SamplerKernels, architecture: Architecture, dtype: jnp.dtype
) -> tuple[SamplerKernels, list[str]]:
    """Those of `fused` that agree with the portable ones on a small input, and a warning for each of the others."""
    experts = model_kernels.Kernels(grouped_matmul=fused.grouped_matmul)
    experts, warnings = model_kernels.checked_kernels(experts, architecture, dtype)
    reader = fused.reader
    if not isinstance(reader, PortableReader) and (problem := _disagreement(reader, architecture, dtype)):
        reader = PortableReader()
        warnings.append(f"The sampler's paged attention kernel {problem}. The slower, portable one is used.")
    return SamplerKernels(reader, experts.grouped_matmul), warnings


def _disagreement(candidate: Reader, a: Architecture, dtype: jnp.dtype) -> str:
    """On shuffled pages, and sequences that end at a page's start, inside one and at the table's end."""
    random, ends, table_width = np.random.default_rng(0), np.array([33, 300, 512]), 16
    table = 1 + random.permutation(len(ends) * table_width).reshape(len(ends), -1).astype(np.int32)
    pages = (1 + table.size, a.kv_heads, PAGE_TOKENS, a.head_width)
    cache = Cache(*(jnp.asarray(random.normal(size=pages), dtype) for _ in Cache._fields))
    rows = [Rows(jnp.asarray(table), jnp.asarray(ends[:, None] + np.arange(-span, 0))) for span in (1, RUN_TOKENS)]
    shapes = [(len(ends), a.kv_heads, span * a.heads // a.kv_heads, a.head_width) for span in (1, RUN_TOKENS)]
    queries = [jnp.asarray(random.normal(size=shape), dtype) for shape in shapes]

    def attended(reader: Reader) -> np.ndarray:
        read = jax.jit(lambda rows, cache, q: reader.read(reader.plan(rows), cache, q))
        outputs = [np.asarray(read(some, cache, q), np.float32) for some, q in zip(rows, queries, strict=True)]
        return np.concatenate(outputs, axis=2)

    try:
        found = attended(candidate)
    except Exception as error:  # Such as a chip that is too old.
        return f"does not run here ({type(error).__name__}: {str(error).strip()[:200]})"
    expected = attended(PortableReader())
    worst = np.max(np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1))
    return "" if worst < _TOLERANCE[dtype.name] else f"differs from the portable one by {worst:.1e}"
