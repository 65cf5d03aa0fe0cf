"""What the compiler must be told, so that a program gives the same bits in every process."""

from jax.sharding import Mesh

# Left to itself, XLA picks a GPU's matmuls by timing them, and scatters in whatever order its threads run. Where it
# may not time them, it can find no tiles for a matmul in Triton, so cuBLAS does all.
_ON_A_GPU = {"xla_gpu_deterministic_ops": True, "xla_gpu_enable_triton_gemm": False}


def compiler_options(mesh: Mesh, deterministic: bool) -> dict[str, bool]:
    return _ON_A_GPU if deterministic and mesh.devices.flat[0].platform == "gpu" else {}
