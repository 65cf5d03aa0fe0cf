"""How much of a GPU's memory JAX gets. It is asked for before JAX is imported, so this file must not import it."""

import os

GPU_MEMORY_SHARE = 0.9  # NCCL and the CUDA context need the rest. The launch scripts have the same figure.


def ask_for_gpu_memory() -> None:
    """The user's share comes first. JAX has two names for it, and refuses to be given both."""
    if not (os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")):
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(GPU_MEMORY_SHARE)
