"""What the hardware can do, and how much arithmetic a piece of work is."""

import itertools
import json
import operator
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hs_jax.jobs.capacity.hardware import CHIPS
from peers.cases import UnavailableError
from peers.duel import Setup, torch_device

_DEVICE_KINDS = {"TPU v5": "v5p", "TPU v5p": "v5p", "TPU v6 lite": "v6e"}


class Work(NamedTuple):
    tokens: float
    flops: float


def forward_flops(model: Path, sequences: Sequence[Sequence[int]], logits: int) -> float:
    """Of a dense model. A prefix that sequences share is counted once, as it is computed here."""
    ordered = sorted(map(list, sequences))
    shared = [sum(itertools.takewhile(bool, map(operator.eq, a, b))) for a, b in itertools.pairwise(ordered)]
    tokens = sum(map(len, ordered)) - sum(shared)
    pairs = (sum(len(sequence) ** 2 for sequence in ordered) - sum(length**2 for length in shared)) / 2
    c = json.loads((model / "config.json").read_text())
    width, heads = c["hidden_size"], c["num_attention_heads"]
    head_width = c.get("head_dim") or width // heads
    layer = width * (2 * (heads + c["num_key_value_heads"]) * head_width + 3 * c["intermediate_size"])
    products = c["num_hidden_layers"] * (tokens * layer + 2 * pairs * heads * head_width)
    return 2 * (products + logits * width * c["vocab_size"])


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
