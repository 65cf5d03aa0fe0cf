"""What the hardware can do, and how much arithmetic a piece of work is."""

import itertools
import math
import operator
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hs_jax.jobs.capacity.hardware import CHIPS
from hs_jax.learning.model.architecture import read_architecture
from peers.cases import UnavailableError
from peers.duel import Setup, torch_device

_DEVICE_KINDS = {"TPU v5": "v5p", "TPU v5p": "v5p", "TPU v6 lite": "v6e"}


class Work(NamedTuple):
    tokens: float
    flops: float


def forward_flops(model: Path, sequences: Sequence[Sequence[int]], logits: int) -> float:
    """Of a dense model. A prefix that sequences share is counted once, as it is computed here."""
    from hs_jax.learning.model.weights import weight_table  # PyTorch's process imports this file, and needs no JAX.

    ordered = sorted(map(list, sequences))
    shared = [sum(itertools.takewhile(bool, map(operator.eq, a, b))) for a, b in itertools.pairwise(ordered)]
    tokens = sum(map(len, ordered)) - sum(shared)
    pairs = (sum(len(sequence) ** 2 for sequence in ordered) - sum(length**2 for length in shared)) / 2
    a = read_architecture(model)
    products = tokens * sum(math.prod(w.shape) for w in weight_table(a).values() if w.layers and len(w.shape) > 2)
    products += len(a.attention_layers) * 2 * pairs * a.heads * a.head_width
    if r := a.recurrence:
        products += len(a.recurrent_layers) * tokens * 3 * r.value_heads * r.key_width * r.value_width
    return 2 * (products + logits * a.width * a.vocabulary)


def find_device() -> tuple[str, str, int]:
    """The platform, the kind of its first device, and the bytes that JAX may use of it. Those are 0 for a CPU."""
    import jax

    device = jax.devices()[0]
    return device.platform, device.device_kind, (device.memory_stats() or {}).get("bytes_limit", 0)


def peak_flops(device_kind: str) -> float | None:
    """The maker's bfloat16 figure."""
    name = _DEVICE_KINDS.get(device_kind, device_kind.lower())
    return next((chip.flops for family, chip in CHIPS.items() if family in name), None)


def jax_matmul_gflops(setup: Setup) -> float:
    import jax

    from hs_jax.learning.model.ops import project

    x, product = jax.random.normal(jax.random.key(0), (_side(setup),) * 2, setup.dtype), jax.jit(project)
    return _gflops(lambda: product(x, x).block_until_ready(), len(x))


def torch_matmul_gflops(setup: Setup) -> float | None:
    import torch

    try:
        x = torch.randn((_side(setup),) * 2, dtype=getattr(torch, setup.dtype), device=torch_device(setup.platform))
    except UnavailableError:
        return None
    return _gflops(lambda: (x @ x.T)[0, 0].item(), len(x))


def _side(setup: Setup) -> int:
    return (2048 if setup.platform == "cpu" else 8192) // setup.shrink


def _gflops(multiply: Callable[[], Any], side: int) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        multiply()
        return time.perf_counter() - start

    return 2 * side**3 / min(seconds() for _ in range(10)) / 1e9
