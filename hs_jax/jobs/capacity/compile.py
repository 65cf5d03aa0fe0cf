"""Compiles a run's updates with the real TPU or GPU compiler, for chips that are only described.

A program of its own, because the compiler must start offline: a pickled `Workload` comes in, and JSON goes out.
"""

import json
import pickle
import re
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from hs_jax.jobs.capacity.gpus import GPUS, target_config
from hs_jax.jobs.capacity.hardware import Hardware
from hs_jax.jobs.capacity.hlo import host_branches, host_loops, instructions, pallas_kernels
from hs_jax.jobs.capacity.workload import Workload
from hs_jax.jobs.training.updates import make_updates
from hs_jax.learning.kernels.choice import configured_kernels
from hs_jax.learning.model.sharding import bytes_per_chip, make_mesh, rows_per_batch
from hs_jax.learning.update.rows import padding_rows, row_form

_OUT_OF_MEMORY = re.compile(r"(?:Used|required for HLO temporaries \() ?([\d.]+)([KMGT])")


def compile_updates(work: Workload) -> dict[str, Any]:
    """The most memory that any program needs beyond its state and gradients, and what else the compiler shows."""
    programs, working, texts = trace_programs(work, described_devices(work.hardware, work.trainer_chips)), 0, []
    # `score` needs less than `accumulate`, and a critic's programs are the policy's without the logits.
    for traced, held in (programs["accumulate"], programs["apply"]):
        try:
            compiled = traced.lower().compile()
        except jax.errors.JaxRuntimeError as error:  # Only the TPU compiler refuses a program that is too large.
            if not ("hbm" in str(error).lower() and (used := _OUT_OF_MEMORY.search(str(error)))):
                raise
            needed = int(float(used[1]) * 1024 ** (1 + "KMGT".index(used[2])))
            return {"working": needed - held * used[0].startswith("Used"), "kernels": [], "compiles": False}
        working = max(working, peak_bytes(compiled) - held)
        texts.append(compiled.as_text() or "")
    found = {"working": working, "kernels": sorted(pallas_kernels("\n".join(texts))), "compiles": True}
    if work.hardware.chip.platform == "gpu":
        steps = [step for text in texts for step in instructions(text)]
        found |= {"host_loops": len(host_loops(steps)), "host_branches": host_branches(steps)}
    return found


def described_devices(hardware: Hardware, chips: int) -> Sequence[Any]:
    """They can be compiled for, and run nothing. Only GPUs can be fewer than the hardware has."""
    if hardware.chip.platform == "tpu":
        small = {"chips_per_host_bounds": (1, 1, 1)} if hardware.chips == 1 else {}
        return topologies.get_topology_desc(f"{hardware.family}:{hardware.layout}", platform="tpu", **small).devices
    on_a_host = min(chips, hardware.chips_on_a_host)
    layout = f"{chips // on_a_host}x1x{on_a_host}"  # NVLink domains, the hosts in each, and their GPUs.
    target = target_config(GPUS[hardware.family])
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology=layout).devices


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    m: Any = compiled.memory_analysis()
    arrays = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes + m.temp_size_in_bytes
    return arrays + m.generated_code_size_in_bytes


def trace_programs(
    work: Workload, devices: Sequence[Any], model: str = "policy"
) -> dict[str, tuple[jax.stages.Traced, int]]:
    """Those of the policy or the critic, each with the bytes of the state and gradients that it is given."""
    settings = work.settings
    mesh = make_mesh(settings.mesh, work.architecture, devices)
    kernels = configured_kernels(settings.model, work.hardware.chip.platform)
    rows = padding_rows(
        rows_per_batch(mesh), work.row_tokens, row_form(work.architecture, settings.train.replay_routes)
    )
    if settings.loss.kl:
        rows = rows._replace(reference_logprob=rows.targets.weight)
    valid_ids = work.architecture.vocabulary - 1  # One short, so that the mask of unused ids is compiled too.
    update: Any = make_updates(settings, work.architecture, mesh, kernels, valid_ids, supervised=False)[model]
    state = update.state_on_device
    grads = state.params.trained_weights()
    accumulate = update.accumulate.trace(grads, state.params, rows, np.float32(1))
    return {
        "score": (update.score.trace(state.params, rows), bytes_per_chip(state.params)),
        "accumulate": (accumulate, bytes_per_chip((grads, state.params))),
        "apply": (update.apply.trace(state, grads), bytes_per_chip((grads, state))),
    }


if __name__ == "__main__":
    print(json.dumps(compile_updates(pickle.load(sys.stdin.buffer))))
