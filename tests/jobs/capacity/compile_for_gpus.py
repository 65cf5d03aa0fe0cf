"""Compiles the policy's, the critic's or the sampler's programs, under a Python that has the cuda extra.

The arguments are that part, a config, a topology, and overrides as JSON. Out goes JSON: for each program its text,
and the bytes that it needs beyond its state.
"""

import json
import sys

import hs_jax
from hs_jax.core.config import settings_of
from hs_jax.core.settings import MeshSettings
from hs_jax.jobs.capacity.compile import described_devices, peak_bytes, trace_programs
from hs_jax.jobs.capacity.hardware import parse_topology
from hs_jax.jobs.capacity.workload import workload_of
from hs_jax.learning.model.decoder import compute_dtype
from hs_jax.learning.model.sharding import make_mesh
from tests.support.traced_sampler import trace_sampler


def learner_programs(work, model):
    for name, (traced, held) in trace_programs(
        work, described_devices(work.hardware, work.trainer_chips), model
    ).items():
        yield name, traced.lower().compile(), held


def sampler_programs(work):
    settings, a, tensor = work.settings, work.architecture, work.settings.engine_devices
    mesh = make_mesh(MeshSettings(tensor=tensor), a, described_devices(work.hardware, tensor))
    dtype, fused = compute_dtype(settings.model.dtype, "gpu"), settings.model.kernels == "fused"
    programs = trace_sampler(a, settings.engine, mesh, dtype=dtype, max_tokens=work.longest_sequence, fused=fused)
    for name, traced in programs.items():
        compiled = traced.lower().compile()
        yield name, compiled, compiled.memory_analysis().argument_size_in_bytes


if __name__ == "__main__":
    part, config, topology, overrides = sys.argv[1:]
    work = workload_of(settings_of(hs_jax.load_config(config, json.loads(overrides))), parse_topology(topology))
    programs = sampler_programs(work) if part == "sampler" else learner_programs(work, part)
    print(json.dumps({name: [compiled.as_text(), peak_bytes(compiled) - held] for name, compiled, held in programs}))
