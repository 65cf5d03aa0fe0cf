"""How much of a GPU's memory JAX gets. It is asked for before JAX is imported, so this file must not import it."""

import os

GPU_MEMORY_SHARE = 0.9  # NCCL and the CUDA context need the rest. launch/gpu_node.sh has the same figure.


def ask_for_gpu_memory() -> None:
    """JAX's own variable comes first."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
