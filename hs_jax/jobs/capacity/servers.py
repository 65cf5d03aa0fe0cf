"""What an SGLang server's chip holds, by arithmetic: its share of the weights, and a KV cache in what is left."""

from typing import Any

from hs_jax.jobs.capacity.estimate import parameter_count
from hs_jax.jobs.capacity.workload import Workload
from hs_jax.learning.sampler.room import slot_bytes, token_bytes

# The share of `hbm_bytes` for weights and cache. On a TPU the rest must take a second copy of the weights, during an
# update. On a GPU, `hbm_bytes` leaves out a tenth already.
_STATIC_SHARE = {"tpu": 0.7, "gpu": 0.9}


def cache_bytes(work: Workload, tokens: int, chips: int = 1) -> int:
    """On each of a sampler's chips: one sequence's keys and values, and the state of its recurrent layers."""
    a = work.architecture
    return token_bytes(a, work.dtype) // a.kv_heads * max(a.kv_heads // chips, 1) * tokens + slot_bytes(a) // chips


def servers_fit(work: Workload) -> bool:
    return not (servers := server_plan(work)) or servers["fits"]


def server_plan(work: Workload) -> dict[str, Any] | None:
    """None unless a launch script would start servers."""
    if not work.server_chips:
        return None
    a, chip, tensor = work.architecture, work.hardware.chip, work.settings.sglang.tensor
    size, static = work.dtype.itemsize, _STATIC_SHARE[chip.platform]
    weights = parameter_count(a) * size // tensor
    cache = max(int(static * chip.hbm_bytes) - weights, 0)
    sequence = cache_bytes(work, work.longest_sequence, tensor)
    can_update = chip.platform == "gpu" or weights <= (1 - static) * chip.hbm_bytes
    return {
        "fits": can_update and cache >= sequence,
        "chips": work.server_chips,
        "tensor": tensor,
        "weights": weights,
        "kv_cache": cache,
        "longest_sequences": cache // sequence * (work.server_chips // tensor),
        "method": "estimate",
    }
