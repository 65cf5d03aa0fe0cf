"""Finds the fastest tiles for this GPU's kernels, in bfloat16: `python benchmarks/tune.py`.

A kernel's candidates are checked against the portable kernel and timed, while the other kernels keep their tiles. The
best are printed as a `line` for a table in hs_jax/learning/kernels/gpu_tiles.py. A CPU rehearses this in Pallas's
interpreter.
"""

import functools
import statistics
import timeit
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attention
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from kernel_errors import TOLERANCE, Kernel, forward_and_backward, random_arrays, worst_error
from peers.cases import Case, Figures, UnavailableError, run_cases

from hs_jax.learning.kernels import gpu_tiles
from hs_jax.learning.kernels.choice import PORTABLE
from hs_jax.learning.kernels.gpu_attention import gpu_attention
from hs_jax.learning.kernels.gpu_matmul import gpu_matmul

DTYPE, REPEATS = "bfloat16", 7
ATTENTION = [(16_384, 32, 8, 128), (16_384, 8, 2, 256)]  # Tokens, heads, KV heads and width: Qwen3-4B's, Qwen3.5-2B's.
MATMUL = (65_536, 128, 768, 2048)  # Rows, experts, outputs and inputs, as in Qwen3-30B-A3B.
CPU_ATTENTION, CPU_MATMUL, CPU_CANDIDATES = [(256, 2, 1, 16)], (256, 4, 24, 32), 2

_QUERY_TILES = [
    *((128, 64, 8, stages) for stages in (2, 3, 4)),
    *((128, 128, 8, stages) for stages in (2, 3)),
    *((64, 64, 4, stages) for stages in (2, 3)),
    (128, 32, 8, 3),
    (128, 32, 4, 3),
    (64, 128, 4, 3),
]
_KEY_TILES = [
    *((128, 32, 8, stages) for stages in (2, 3, 5)),
    *((128, 64, 8, stages) for stages in (2, 3)),
    *((64, 64, 4, stages) for stages in (2, 3)),
    (64, 32, 4, 3),
    (64, 64, 8, 3),
]
# For heads wider than 128, most of those above overflow the shared memory or the registers.
_WIDE_TILES = [(128, 32, 8, 2), (128, 16, 8, 3), (64, 64, 8, 2), (64, 32, 8, 2), (64, 32, 4, 3), (32, 16, 8, 2)]
_MATMUL_TILES = [
    *((128, 256, 64, 8, stages) for stages in (3, 4)),
    (256, 128, 64, 8, 3),
    (128, 128, 64, 4, 3),
    (128, 128, 64, 8, 4),
    (128, 128, 32, 4, 4),
    (64, 256, 32, 4, 4),
]
# For each tile: which of the output and the gradients it computes, and what to try besides the table's.
CANDIDATES = {
    "forward": (slice(0, 1), _QUERY_TILES),
    "dq": (slice(1, 2), _QUERY_TILES),
    "dkv": (slice(2, 4), _KEY_TILES),
    "product": (slice(0, 2), _MATMUL_TILES),
    "weight_gradient": (slice(2, 3), _MATMUL_TILES),
}


class Job(NamedTuple):
    table: str
    key: tuple[str | int, ...]
    tiles: Any  # What the table gives now.
    fused: Kernel
    portable: Kernel
    arrays: Sequence[Array]
    layouts: Sequence[Array]  # The kernel's integers. Their times are added up.
    candidates: Sequence[tuple[int, ...]] = ()  # In place of each kernel's own.


def attention_job(tokens: int, heads: int, kv_heads: int, width: int) -> Job:
    arrays = random_arrays([(tokens, count, width) for count in (heads, kv_heads, kv_heads, heads)], DTYPE)
    key, tiles = (gpu_tiles.generation(), DTYPE, width), gpu_tiles.attention_tiles(jnp.dtype(DTYPE), width)
    rows = [jnp.asarray(ends) for ends in attention.rows(tokens).values()]
    return Job("ATTENTION", key, tiles, gpu_attention, PORTABLE.attention, arrays, rows, _WIDE_TILES * (width > 128))


def matmul_job(rows: int, groups: int, outputs: int, inputs: int) -> Job:
    arrays = random_arrays([(rows, inputs), (groups, outputs, inputs), (rows, outputs)], DTYPE)
    key, tiles = (gpu_tiles.generation(), DTYPE), gpu_tiles.matmul_tiles(jnp.dtype(DTYPE))
    random = np.random.default_rng(0)
    sizes = jnp.asarray(random.multinomial(rows, random.dirichlet([2] * groups)), jnp.int32)
    return Job("MATMUL", key, tiles, gpu_matmul, PORTABLE.grouped_matmul, arrays, [sizes])


def measure(job: Job, kernel: Kernel, expected: Sequence[Sequence[Array]], results: slice = slice(None)) -> Figures:
    """The compiler drops the kernels that `results` do not need. Attention's gradients need its forward pass."""
    try:
        program = jax.jit(lambda *inputs: forward_and_backward(kernel, *inputs)[results])
        compiled = program.lower(job.arrays, job.layouts[0]).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UnavailableError(f"It does not fit this GPU: {str(error)[:150]}") from error

    def run() -> list[Sequence[Array]]:
        return jax.block_until_ready([compiled(job.arrays, integers) for integers in job.layouts])

    worst = np.max([worst_error(found, right[results]) for found, right in zip(run(), expected, strict=True)])
    if not worst < TOLERANCE[DTYPE]:  # NaN too.
        return {"failed": f"It differs from the portable kernel by {worst:.2g}."}
    return {"milliseconds": 1e3 * statistics.median(timeit.repeat(run, number=1, repeat=REPEATS)), "error": worst}


def tune(job: Job, *, rehearse: bool) -> Iterator[Case]:
    """The portable kernel, the table's tiles, each candidate, and at last the best of them together."""
    expected = [forward_and_backward(job.portable, job.arrays, integers) for integers in job.layouts]
    fastest: dict[str, tuple[float, Any]] = {}

    def with_tiles(tiles: Any) -> Kernel:
        return functools.partial(job.fused, tiles=tiles, interpret=rehearse)

    def try_tile(name: str, tile: Any) -> Figures:
        figures = measure(job, with_tiles(job.tiles._replace(**{name: tile})), expected, CANDIDATES[name][0])
        if "milliseconds" in figures:
            timed = figures["milliseconds"], tile
            fastest[name] = min(fastest.get(name, timed), timed)
        return figures

    def best_line() -> Figures:
        best = job.tiles._replace(**{name: tile for name, (_, tile) in fastest.items()})
        figures = measure(job, with_tiles(best), expected)
        line = f"{job.key}: {tuple(map(tuple, best))},"
        return figures if "failed" in figures else figures | {"line": line}

    names = {"device": jax.devices()[0].device_kind, "table": job.table, "key": job.key}
    yield Case(names | {"tiles": "portable"}, functools.partial(measure, job, job.portable, expected))
    yield Case(names | {"tiles": "present"}, functools.partial(measure, job, with_tiles(job.tiles), expected))
    for name, present in job.tiles._asdict().items():
        tiles = list(dict.fromkeys([present, *map(present._make, job.candidates or CANDIDATES[name][1])]))
        for tile in tiles[:CPU_CANDIDATES] if rehearse else tiles:
            yield Case(names | {"kernel": name, "tile": tile}, functools.partial(try_tile, name, tile))
    yield Case(names | {"tiles": "best"}, best_line)


def cases() -> Iterator[Case]:
    device = jax.devices()[0]
    if device.platform == "tpu":
        yield Case({"device": device.device_kind}, lambda: {"skipped": "Only a GPU's kernels have a table of tiles."})
        return
    on_cpu = device.platform == "cpu"
    for shape in CPU_ATTENTION if on_cpu else ATTENTION:
        yield from tune(attention_job(*shape), rehearse=on_cpu)
    yield from tune(matmul_job(*(CPU_MATMUL if on_cpu else MATMUL)), rehearse=on_cpu)


if __name__ == "__main__":
    run_cases(cases())
