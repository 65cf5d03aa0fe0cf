"""Runs our SGLang-JAX launcher, in that project's Python, with its reused host buffer on a 64-byte boundary.

JAX shares such an array with a CPU device and copies any other. Where NumPy puts it is luck, and differs by process.
"""

import runpy
from pathlib import Path

import numpy as np
from sgl_jax.srt.mem_cache.memory_pool import ReqToTokenPool


def aligned(pool, size):
    spare = np.zeros(size + 16, np.int32)
    pool.cache_loc_host_buf = spare[-spare.ctypes.data % 64 // 4 :][:size]


if __name__ == "__main__":
    ReqToTokenPool.init_cache_loc_host_buffer = aligned
    runpy.run_path(str(Path(__file__).parents[2] / "launch" / "sglang_jax_server.py"), run_name="__main__")
