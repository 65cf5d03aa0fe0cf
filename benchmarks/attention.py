"""Tree attention, forward and backward, on one device of this machine: `python benchmarks/attention.py`.

Times the fused kernel against the portable one in bfloat16, after checking that they agree. A CPU has only the portable
one. TFLOP/s counts the visible pairs of tokens alone, at two products forward and four backward.
"""

import argparse
import functools
import json
import statistics
import sys
import timeit
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hs_jax.model.blocked_attention import blocked_attention
from hs_jax.model.gpu_attention import gpu_attention, suits_cudnn
from hs_jax.model.tpu_attention import tpu_attention
from hs_jax.model.tree_attention import RowAttention

HEADS, KV_HEADS, WIDTH = 32, 8, 128  # As in Qwen3-8B.
BRANCHES, REPEATS, TOLERANCE = 7, 5, 2e-2
LINE = "{device}  {tokens:6} tokens  {row:6}  {kernel:8}  {milliseconds:9.1f} ms  {tflops:8.3f} TFLOP/s"


def rows(tokens: int) -> dict[str, np.ndarray]:
    """Each row's subtree_end. The tree is a prompt with branches as long as itself."""
    length = tokens // (BRANCHES + 1)
    tree = np.repeat([tokens, *range(2 * length, tokens + 1, length)], length)
    return {"causal": np.full(tokens, tokens), "tree": tree}


def kernels(q: Array) -> dict[str, RowAttention]:
    found: dict[str, RowAttention] = {"portable": blocked_attention}
    if jax.default_backend() == "tpu":
        found["pallas"] = tpu_attention
    if jax.default_backend() == "gpu" and suits_cudnn(q):
        found["cudnn"] = gpu_attention
    return found


@functools.partial(jax.jit, static_argnums=0)
def forward_and_backward(attend: RowAttention, arrays: Sequence[Array], subtree_end: Array) -> tuple[Array, ...]:
    *qkv, d_out = arrays
    out, vjp = jax.vjp(lambda *qkv: attend(*qkv, subtree_end), *qkv)
    return out, *vjp(d_out)


def relative_error(found: Sequence[Array], expected: Sequence[Array]) -> float:
    pairs = ((a.astype(jnp.float32), b.astype(jnp.float32)) for a, b in zip(found, expected, strict=True))
    return float(np.max([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs]))


def median_seconds(*arguments: Any) -> float:
    times = timeit.repeat(lambda: jax.block_until_ready(forward_and_backward(*arguments)), number=1, repeat=REPEATS)
    return statistics.median(times)


def measure(tokens: int) -> Iterator[dict[str, Any]]:
    arrays = [
        jax.random.normal(jax.random.key(seed), (tokens, heads, WIDTH), jnp.bfloat16)
        for seed, heads in enumerate((HEADS, KV_HEADS, KV_HEADS, HEADS))
    ]
    for row, ends in rows(tokens).items():
        flops = 6 * 2 * HEADS * WIDTH * int((ends - np.arange(tokens)).sum())
        inputs = (arrays, jnp.asarray(ends, jnp.int32))
        expected = forward_and_backward(blocked_attention, *inputs)
        for kernel, attend in kernels(arrays[0]).items():
            error = relative_error(forward_and_backward(attend, *inputs), expected)
            if not error < TOLERANCE:  # NaN too.
                sys.exit(f"The {kernel} kernel is off by {error:.2g} on a {row} row of {tokens} tokens.")
            seconds = median_seconds(attend, *inputs)
            case = {"device": jax.devices()[0].device_kind, "tokens": tokens, "row": row, "kernel": kernel}
            yield case | {"milliseconds": seconds * 1e3, "tflops": flops / seconds / 1e12, "relative_error": error}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    as_json = parser.parse_args().json
    for tokens in (256, 512) if jax.default_backend() == "cpu" else (4096, 16_384, 32_768, 65_536):
        for result in measure(tokens):
            print(json.dumps(result) if as_json else LINE.format(**result), flush=True)
