"""What to change when a run does not fit. Each candidate is estimated, scaled by what the compiler found."""

from collections.abc import Iterator
from typing import Any

from hs_jax.core.config import changed
from hs_jax.core.errors import UserError
from hs_jax.jobs.capacity.estimate import memory_parts
from hs_jax.jobs.capacity.hardware import GIB
from hs_jax.jobs.capacity.workload import Workload

Changes = dict[str, Any]


def suggestions(work: Workload, parts: dict[str, int]) -> list[str]:
    """First the fewest changes that keep the run's results as they are, then those that do not."""
    scale, limit = parts["working"] / memory_parts(work)["working"], work.hardware.chip.hbm_bytes

    def need(changes: Changes, work: Workload = work) -> float:
        try:
            estimate = memory_parts(_changed(work, changes))
        except UserError:  # A mesh that this model or hardware does not allow.
            return float("inf")
        return sum(estimate.values()) + (scale - 1) * estimate["working"]

    def describe(changes: Changes, prefix: str = "", work: Workload = work) -> str:
        flags = [prefix, *(f"--config.{key}={value}" for key, value in changes.items())]
        return f"{' '.join(flags).strip()}  (about {need(changes, work) / GIB:.0f} GiB)"

    def exact_changes(work: Workload) -> Changes:
        chosen: Changes = {}
        while need(chosen, work) > limit:
            best = min((chosen | step for step in _steps(_changed(work, chosen))), key=lambda c: need(c, work))
            if need(best, work) > 0.99 * need(chosen, work):
                break
            chosen = best
        return chosen

    advice = []
    for hardware in [work.hardware, *work.hardware.larger]:
        other = work._replace(hardware=hardware)
        if need({}, other) < float("inf") and need(changes := exact_changes(other), other) <= limit:
            advice.append(describe(changes, f"--topology={hardware}" * (hardware != work.hardware), other))
            if hardware != work.hardware:
                break
    shorter = {"rollout.max_response_tokens": work.settings.rollout.max_response_tokens // 2, "train.row_tokens": 0}
    for changes in ({"lora.rank": work.settings.lora.rank or 16}, shorter):
        if need(changes) <= limit:
            advice.append(f"{describe(changes)}, which changes the experiment")
    return advice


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
