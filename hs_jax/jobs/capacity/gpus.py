"""What XLA's GPU compiler must be told about a GPU that is not there.

The figures are those of the SXM models in openxla/xla, `xla/backends/gpu/target_config/specs/`. The kernels choose
their tiles by the name.
"""

from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    compute_capability: int
    cores: int
    fpus_per_core: int
    clock_ghz: float
    shared_memory_per_core: int  # This and the rest are in bytes.
    l2_cache: int
    memory: int
    memory_per_second: int


GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 167_936, 41_943_040, 85_100_068_864, 2_039_040_000_000),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 233_472, 52_428_800, 84_942_979_072, 3_352_320_000_000),
    "h200": Gpu("NVIDIA H200", 9, 132, 128, 1.98, 233_472, 52_428_800, 151_397_597_184, 4_800_000_000_000),
    "b200": Gpu("NVIDIA B200", 10, 148, 128, 1.965, 233_472, 132_644_864, 191_502_876_672, 7_672_320_000_000),
}
_RESERVED_SHARED_MEMORY = 1024  # What CUDA keeps for itself in each block.


def target_config(gpu: Gpu) -> str:
    """A `GpuTargetConfigProto` as text."""
    features = "ACCELERATED_FEATURES" if gpu.compute_capability >= 9 else "NONE"
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {gpu.compute_capability} feature_extension: {features} }}
            core_count: {gpu.cores}
            fpus_per_core: {gpu.fpus_per_core}
            clock_rate_ghz: {gpu.clock_ghz}
            device_memory_size: {gpu.memory}
            memory_bandwidth: {gpu.memory_per_second}
            l2_cache_size: {gpu.l2_cache}
            shared_memory_per_core: {gpu.shared_memory_per_core}
            shared_memory_per_block_optin: {gpu.shared_memory_per_core - _RESERVED_SHARED_MEMORY}
            shared_memory_per_block: 49152
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            threads_per_core_limit: 2048
            threads_per_block_limit: 1024
            threads_per_warp: 32
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}
    """
