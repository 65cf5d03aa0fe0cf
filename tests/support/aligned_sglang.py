"""Runs our SGLang-JAX launcher, in that project's Python, with its reused host buffer on a 64-byte boundary.

JAX shares such an array with a CPU device and copies any other. Where NumPy puts it is luck, and differs by process.
The kernel for Qwen3.5's experts runs only on TPUs, so plain JAX stands in for it.
"""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from sgl_jax.srt.layers import fused_moe
from sgl_jax.srt.mem_cache.memory_pool import ReqToTokenPool


def aligned(pool, size):
    spare = np.zeros(size + 16, np.int32)
    pool.cache_loc_host_buf = spare[-spare.ctypes.data % 64 // 4 :][:size]


def plain_experts(*, tokens, w1, w2, w3, topk_weights, topk_ids, **_):
    @jax.sharding.auto_axes(out_sharding=jax.P())
    def mix(tokens, w1, w2, w3, topk_weights, topk_ids):
        shares = (jax.nn.one_hot(topk_ids, len(w1)) * topk_weights[..., None]).sum(1)
        return jnp.einsum("te,etw->tw", shares, (jax.nn.silu(tokens @ w1) * (tokens @ w3)) @ w2)

    return mix(tokens, w1, w2, w3, topk_weights, topk_ids)


if __name__ == "__main__":
    fused_moe.fused_ep_moe = plain_experts
    ReqToTokenPool.init_cache_loc_host_buffer = aligned
    runpy.run_path(str(Path(__file__).parents[2] / "launch" / "sglang_jax_server.py"), run_name="__main__")
