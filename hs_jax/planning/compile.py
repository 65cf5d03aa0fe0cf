"""Compiles a run's updates with the real TPU compiler, for chips that are only described.

A program of its own, because libtpu must start offline: a pickled `Workload` comes in, and JSON goes out.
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

from hs_jax.learn.rows import padding_rows
from hs_jax.model.kernels import configured_kernels
from hs_jax.model.sharding import make_mesh, rows_per_batch
from hs_jax.planning.estimate import bytes_per_chip
from hs_jax.planning.workload import Workload
from hs_jax.training.updates import make_updates

_OUT_OF_MEMORY = re.compile(r"(?:Used|required for HLO temporaries \() ?([\d.]+)([KMGT])")
_KERNEL = re.compile(r"^\s*(?:ROOT )?%?([a-z_]+?)[.\d]* = .*tpu_custom_call", re.MULTILINE)


def compile_updates(work: Workload) -> dict[str, Any]:
    """The most memory that any program needs beyond its state and gradients, and the Pallas kernels in them."""
    hardware = work.hardware
    small = {"chips_per_host_bounds": (1, 1, 1)} if hardware.chips == 1 else {}
    devices = topologies.get_topology_desc(f"{hardware.family}:{hardware.layout}", platform="tpu", **small).devices
    working, names = 0, set()
    for traced, held in trace_programs(work, devices):
        try:
            compiled = traced.lower().compile()
        except jax.errors.JaxRuntimeError as error:
            if not ("hbm" in str(error).lower() and (used := _OUT_OF_MEMORY.search(str(error)))):
                raise
            needed = int(float(used[1]) * 1024 ** (1 + "KMGT".index(used[2])))
            return {"working": needed - held * used[0].startswith("Used"), "kernels": [], "compiles": False}
        m = compiled.memory_analysis()
        total = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes + m.temp_size_in_bytes
        working = max(working, total + m.generated_code_size_in_bytes - held)
        names |= set(_KERNEL.findall(compiled.as_text()))
    return {"working": working, "kernels": sorted(names), "compiles": True}


def trace_programs(work: Workload, devices: Sequence[Any]) -> list[tuple[jax.stages.Traced, int]]:
    """Those that need the most memory, each with the bytes of the state and gradients that it is given.

    `score` needs less than `accumulate`, and a critic's programs are the policy's without the logits.
    """
    settings = work.settings
    mesh = make_mesh(settings.mesh, work.architecture, devices)
    kernels = configured_kernels(settings.model, "tpu")
    rows = padding_rows(rows_per_batch(mesh), work.row_tokens)
    if settings.loss.kl:
        rows = rows._replace(reference_logprob=rows.targets.weight)
    valid_ids = work.architecture.vocabulary - 1  # One short, so that the mask of unused ids is compiled too.
    update: Any = make_updates(settings, work.architecture, mesh, kernels, valid_ids, supervised=False)["policy"]
    state = update.state_on_device
    grads = state.params.trained_weights()
    return [
        (update.accumulate.trace(grads, state.params, rows, np.float32(1)), bytes_per_chip((grads, state.params))),
        (update.apply.trace(state, grads), bytes_per_chip((grads, state))),
    ]


if __name__ == "__main__":
    print(json.dumps(compile_updates(pickle.load(sys.stdin.buffer))))
