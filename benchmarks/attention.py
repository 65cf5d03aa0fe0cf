"""Tree attention, forward and backward, on one device of this machine: `python benchmarks/attention.py`.

Times the fused kernel, the portable one and PyTorch's FlexAttention in bfloat16, after checking that they agree. A CPU
has only the portable one. TFLOP/s counts the visible pairs of tokens alone, at two products forward and four backward.
"""

import argparse
import functools
import itertools
import json
import os
import statistics
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from kernel_errors import TOLERANCE, forward_and_backward, random_arrays, worst_error
from peers.cases import Case, Figures, UnavailableError, run_cases
from peers.duel import torch_device

from hs_jax.learning.kernels.choice import PORTABLE, fused_kernels

HEADS, KV_HEADS, WIDTH = 32, 8, 128  # As in Qwen3-4B.
TOKENS, CPU_TOKENS = (4096, 16_384, 32_768, 40_960), (256, 512)
BRANCHES, REPEATS = 7, 5

# From q, k, v, the output's gradient and subtree_end, to the results and a function that computes them again and waits.
Contender = Callable[[Sequence[Array], np.ndarray], tuple[Sequence[Any], Callable[[], Any]]]


def rows(tokens: int) -> dict[str, np.ndarray]:
    """Each row's subtree_end. The tree is a prompt with branches as long as itself."""
    length = tokens // (BRANCHES + 1)
    tree = np.repeat([tokens, *range(2 * length, tokens + 1, length)], length)
    return {"causal": np.full(tokens, tokens, np.int32), "tree": tree.astype(np.int32)}


def ours(attend: Callable[..., Array], arrays: Sequence[Array], ends: np.ndarray) -> tuple[Any, Callable[[], Any]]:
    run = functools.partial(forward_and_backward, attend, arrays, jnp.asarray(ends))
    return run(), lambda: jax.block_until_ready(run())


def fused(arrays: Sequence[Array], ends: np.ndarray) -> tuple[Any, Callable[[], Any]]:
    attend = fused_kernels(jax.default_backend(), arrays[0].dtype).attention
    if attend is PORTABLE.attention:
        raise UnavailableError("This device has no fused kernel.")
    return ours(attend, arrays, ends)


def flex(arrays: Sequence[Array], ends: np.ndarray) -> tuple[Any, Callable[[], Any]]:
    if jax.default_backend() != "gpu":
        raise UnavailableError("FlexAttention has a backward pass only on a GPU.")
    from peers.flex import prepare

    run = prepare([np.asarray(x, np.float32) for x in arrays], ends, torch_device("gpu"))
    return [x.float().cpu().numpy() for x in run()], run


@functools.cache
def inputs(tokens: int) -> list[Array]:
    return random_arrays([(tokens, heads, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)], "bfloat16")


@functools.cache
def expected(tokens: int, row: str) -> Sequence[Any]:
    """The portable kernel's results. They are kept on the host, to leave the device's memory to the contenders."""
    return jax.device_get(forward_and_backward(PORTABLE.attention, inputs(tokens), jnp.asarray(rows(tokens)[row])))


def measure(contender: Contender, tokens: int, row: str) -> Figures:
    ends = rows(tokens)[row]
    found, run = contender(inputs(tokens), ends)
    error = worst_error(found, expected(tokens, row))
    if not error < TOLERANCE["bfloat16"]:  # NaN too.
        return {"failed": f"It differs from the portable kernel by {error:.2g}."}
    seconds = statistics.median(timeit.repeat(run, number=1, repeat=REPEATS))
    flops = 6 * 2 * HEADS * WIDTH * int((ends - np.arange(tokens)).sum())
    return {"milliseconds": seconds * 1e3, "tflops": flops / seconds / 1e12, "error": error}


def cases() -> Iterator[Case]:
    device = jax.devices()[0]
    contenders: dict[str, Contender] = {
        "fused": fused,
        "portable": functools.partial(ours, PORTABLE.attention),
        "flex": flex,
    }
    for kernel, tokens in itertools.product(contenders, CPU_TOKENS if device.platform == "cpu" else TOKENS):
        for row in rows(tokens):
            names = {"device": device.device_kind, "tokens": tokens, "row": row, "kernel": kernel}
            yield Case(names, functools.partial(measure, contenders[kernel], tokens, row))


def describe(result: Mapping[str, Any]) -> str:
    outcome = (
        result.get("failed")
        or result.get("skipped")
        or "{milliseconds:9.1f} ms  {tflops:8.3f} TFLOP/s".format(**result)
    )
    return "{device}  {tokens:6} tokens  {row:6}  {kernel:8}  ".format(**result) + outcome


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    as_json = parser.parse_args().json
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the GPU.
    run_cases(cases(), json.dumps if as_json else describe)
