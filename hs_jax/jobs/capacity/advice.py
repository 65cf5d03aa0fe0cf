"""What to change when a run does not fit. Each candidate is estimated, scaled by what the compiler found."""

import math
from collections.abc import Iterator
from typing import Any

from hs_jax.core.config import changed
from hs_jax.core.errors import UserError
from hs_jax.jobs.capacity.allocation import larger, without_idle_gpus
from hs_jax.jobs.capacity.estimate import memory_parts
from hs_jax.jobs.capacity.hardware import GIB
from hs_jax.jobs.capacity.servers import servers_fit
from hs_jax.jobs.capacity.workload import Workload

Changes = dict[str, Any]


def suggestions(work: Workload, parts: dict[str, int], trainer_fits: bool) -> list[str]:
    """First the fewest changes that keep the run's results as they are, then those that do not.

    Each is whole: with its flags, both the trainer and the servers fit.
    """
    scale, limit = parts["working"] / memory_parts(work)["working"], work.hardware.chip.hbm_bytes
    for_servers = _for_servers(work)
    servers = _changed(work, for_servers).server_chips

    def need(changes: Changes, work: Workload) -> float:
        try:
            estimate = memory_parts(work := _changed(work, changes))
        except UserError:  # A mesh that this model or hardware does not allow.
            return math.inf
        return sum(estimate.values()) + (scale - 1) * estimate["working"] if servers_fit(work) else math.inf

    def describe(changes: Changes, other: Workload) -> str:
        name = _changed(other._replace(hardware=without_idle_gpus(other.hardware, servers)), changes).allocation.name
        flags = [f"--topology={name}"] * (name != work.allocation.name)
        flags += [f"--config.{key}={value}" for key, value in changes.items()]
        return f"{' '.join(flags)}  (about {need(changes, other) / GIB:.0f} GiB)"

    def exact_changes(work: Workload) -> Changes:
        chosen = for_servers
        while limit < need(chosen, work) < math.inf:
            best = min((chosen | step for step in _steps(_changed(work, chosen))), key=lambda c: need(c, work))
            if need(best, work) > 0.99 * need(chosen, work):
                break
            chosen = best
        return chosen

    if trainer_fits and need(for_servers, work) <= limit:
        return [describe(for_servers, work)]
    advice = []
    for hardware in [work.hardware, *larger(work.hardware, servers)]:
        other = work._replace(hardware=hardware)
        if need(changes := exact_changes(other), other) <= limit and (changes or hardware != work.hardware):
            advice.append(describe(changes, other))
            if hardware != work.hardware:
                break
    shorter = {"rollout.max_response_tokens": work.settings.rollout.max_response_tokens // 2, "train.row_tokens": 0}
    for changes in ({"lora.rank": work.settings.lora.rank or 16}, shorter):
        if need(for_servers | changes, work) <= limit:
            advice.append(f"{describe(for_servers | changes, work)}, which changes the experiment")
    return advice


def _for_servers(work: Workload) -> Changes:
    """The least change to servers that fit and can be launched: each within a host, and on TPUs whole hosts."""
    chip, now = work.hardware.chip, {"sglang.tensor": work.settings.sglang.tensor, "sglang.chips": work.server_chips}
    for tensor in (size for size in (now["sglang.tensor"], 2, 4, 8) if size <= chip.joined and work.server_chips):
        unit = chip.joined if chip.platform == "tpu" else tensor
        wanted = {"sglang.tensor": tensor, "sglang.chips": unit * math.ceil(work.server_chips / unit)}
        if unit % tensor == 0 and servers_fit(_changed(work, wanted)):
            return {key: value for key, value in wanted.items() if value != now[key]}
    return {}


def _steps(work: Workload) -> Iterator[Changes]:
    settings = work.settings
    free_fsdp = {"mesh.fsdp": 0} if settings.mesh.fsdp else {}
    yield {"model.remat": "always"}
    yield {"optimizer.offload": True}
    yield {"mesh.sequence": 2 * settings.mesh.sequence} | free_fsdp
    yield {"mesh.data": 1} | free_fsdp
    yield {"engine.tensor": 2 * settings.engine_devices}


def _changed(work: Workload, changes: Changes) -> Workload:
    return work._replace(settings=changed(work.settings, changes))
