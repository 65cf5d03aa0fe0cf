"""Compiles the GPU kernels with the table's tiles, under a Python that has the cuda extra. Prints them as JSON."""

import json
import sys

import jax
import numpy as np
from jax.experimental import topologies

from hs_jax.jobs.capacity.gpus import GPUS, target_config
from hs_jax.jobs.capacity.hlo import pallas_kernels
from hs_jax.learning.kernels import gpu_tiles
from hs_jax.learning.kernels.gpu_attention import gpu_attention
from hs_jax.learning.kernels.gpu_matmul import gpu_matmul
from tests.support.kernels import output_and_gradients

# Only its name and its shared memory, the least that the table allows for, are those of an L40.
SMALL = GPUS["a100"]._replace(name="NVIDIA L40", shared_memory_per_core=100 * 1024)


def compiled_kernels(mesh, kernel, dtype, shapes, integers):
    def step(*arrays):
        return output_and_gradients(kernel, *arrays)

    everywhere = jax.NamedSharding(mesh, jax.P())
    arrays = [jax.ShapeDtypeStruct(shape, dtype, sharding=everywhere) for shape in shapes]
    program = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False))
    compiled = program.lower(*arrays, jax.ShapeDtypeStruct((integers,), "int32", sharding=everywhere)).compile()
    return sorted(pallas_kernels(compiled.as_text()))


def compile_all(gpu):
    described = topologies.get_topology_desc(platform="cuda", target_config=target_config(gpu), topology="1x1x1")
    mesh = jax.sharding.Mesh(np.array(described.devices), ("gpu",))
    for dtype, width in sorted({key[1:] for key in gpu_tiles.ATTENTION}):
        yield compiled_kernels(mesh, gpu_attention, dtype, [(4096, heads, width) for heads in (8, 2, 2, 8)], 4096)
    for dtype in sorted({key[1] for key in gpu_tiles.MATMUL}):
        for rows in (64, 16_384):  # A sampler's few rows shrink the tiles.
            yield compiled_kernels(mesh, gpu_matmul, dtype, [(rows, 2048), (32, 768, 2048), (rows, 768)], 32)


if __name__ == "__main__":
    print(json.dumps(list(compile_all((GPUS | {"small": SMALL})[sys.argv[1]]))))
