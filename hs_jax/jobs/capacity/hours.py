"""How long `hs-jax train` may take, by arithmetic on assumptions. None of them was measured on an accelerator.

The update and the reading of prompts are bound by FLOPs. Sampling is bound by memory: for each token, a sampler reads
its weights once for all running replies, and the cache of each. Episodes are taken to share no tokens.
"""

import math
from typing import Any, NamedTuple

from hs_jax.core.settings import split_list
from hs_jax.jobs.capacity.estimate import parameter_count, sequence_flops
from hs_jax.jobs.capacity.hardware import GIB
from hs_jax.jobs.capacity.servers import cache_bytes, server_plan
from hs_jax.jobs.capacity.workload import Workload


class Assumptions(NamedTuple):
    tokens_per_episode: int
    sampled_tokens_per_episode: int
    utilisation: float  # Of the peak FLOPs. What is recomputed or only scored counts as lost.
    sampling_bandwidth: float  # Of the memory's peak.
    tool_seconds_per_episode: float  # With its sandbox and its grader.


def assumptions_for(work: Workload) -> tuple[Assumptions, Assumptions]:
    """Those of a quick run, and of a slow one."""
    rollout = work.settings.rollout
    most_sampled = min(rollout.max_response_tokens, rollout.max_turns * rollout.max_new_tokens)

    def assume(length: float, utilisation: float, bandwidth: float, tool_seconds: float) -> Assumptions:
        tokens = math.ceil(length * work.longest_sequence)
        sampled = min(math.ceil(tokens / 3), most_sampled)
        return Assumptions(tokens, sampled, utilisation, bandwidth, min(tool_seconds, rollout.max_seconds))

    return assume(0.2, 0.4, 0.7, 5), assume(0.6, 0.2, 0.35, 60)


def hours_plan(work: Workload) -> dict[str, Any]:
    """Each pair is for the quick run and the slow one. Every chip is paid for all the time."""
    cases, steps = assumptions_for(work), work.settings.train.steps
    low, high = hours = [steps * step_seconds(work, case) / 3600 for case in cases]
    return {
        "low": low * work.allocation.total,
        "high": high * work.allocation.total,
        "hours": hours,
        "steps": steps,
        "episodes_per_step": _episodes(work),
        "assumptions": {name: [getattr(case, name) for case in cases] for name in Assumptions._fields},
        "method": "estimate",
    }


def step_seconds(work: Workload, assumed: Assumptions) -> float:
    settings, episodes = work.settings, _episodes(work)
    flops = settings.train.epochs * episodes * sequence_flops(work, assumed.tokens_per_episode)
    update = flops / (work.trainer_chips * work.hardware.chip.flops * assumed.utilisation)
    tools = math.ceil(episodes / settings.rollout.concurrency) * assumed.tool_seconds_per_episode
    acting = _sampling_seconds(work, assumed) + tools
    return max(update, acting) if settings.train.staleness and not work.samples_on_trainer else update + acting


def _episodes(work: Workload) -> int:
    return work.settings.train.tasks_per_step * work.settings.rollout.group_size


def _sampling_seconds(work: Workload, assumed: Assumptions) -> float:
    a, chip, tokens = work.architecture, work.hardware.chip, assumed.tokens_per_episode
    samplers, chips, room = _samplers(work, tokens)
    episodes = math.ceil(_episodes(work) / samplers)  # From here on, all is for one sampler.
    batch = max(min(episodes, work.settings.rollout.concurrency // samplers, room), 1)
    active = parameter_count(a, active=True)
    weights = min(parameter_count(a), batch * active) * work.dtype.itemsize  # Experts that no token chose are not read.
    caches = episodes * cache_bytes(work, tokens // 2)
    read = assumed.sampled_tokens_per_episode * (math.ceil(episodes / batch) * weights + caches)
    prompts = episodes * (1 - assumed.sampled_tokens_per_episode / tokens) * sequence_flops(work, tokens, 1) / 3
    return (
        read / (chip.bytes_per_second * assumed.sampling_bandwidth) + prompts / (chip.flops * assumed.utilisation)
    ) / chips


def _samplers(work: Workload, tokens: int) -> tuple[int, int, int]:
    """How many there are, the chips of each, and the episodes that each has room for."""
    settings = work.settings
    if work.samples_on_trainer:
        room = int(settings.engine.cache_gb * GIB) // cache_bytes(work, tokens)
        return 1, settings.engine_devices, min(room, settings.engine.max_batch)
    tensor = settings.sglang.tensor
    if servers := server_plan(work):
        return (
            work.server_chips // tensor,
            tensor,
            servers["kv_cache"] // cache_bytes(work, tokens, tensor),
        )
    # The user's own are taken to have the same kind of chip, and room enough.
    return len(split_list(settings.sglang.servers)) or 1, tensor, settings.rollout.concurrency
