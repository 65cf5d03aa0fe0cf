"""Memory and FLOPs by arithmetic. What stays on a chip is exact; the update's working memory is an estimate."""

import dataclasses
import math
from typing import Any

import jax

from hs_jax.learn.state import abstract_state
from hs_jax.model.architecture import Architecture, with_lora
from hs_jax.model.decoder import compute_dtype
from hs_jax.model.gpu_attention import MAX_FUSED_TOKENS
from hs_jax.model.sharding import rows_per_batch
from hs_jax.model.weights import weight_table
from hs_jax.planning.hardware import GIB
from hs_jax.planning.workload import Workload
from hs_jax.sampler.engine import check_engine_devices

_SLACK = 1.25  # For padding and fragmentation; fitted to the TPU compiler's figures for the paper's runs.


def parameters(a: Architecture, *, active: bool = False) -> int:
    """With `active`, those that one token passes through."""
    share = a.experts.per_token / a.experts.count if active and a.experts else 1
    return round(sum(math.prod(w.shape) * (share if "experts" in w.axes else 1) for w in weight_table(a).values()))


def micro_batch_flops(work: Workload) -> int:
    """Forward and backward over full rows that share nothing, without what is recomputed (as in arXiv 2204.02311)."""
    a, tokens = work.architecture, work.row_tokens
    head = a.vocabulary * a.width
    body = 6 * (parameters(a, active=True) - head * (2 - a.tied)) + 6 * a.layers * a.heads * a.head_width * tokens
    models = 2 if work.settings.loss.algorithm == "ppo" else 1
    return (models * body + 6 * head) * tokens * rows_per_batch(work.mesh)


def bytes_per_chip(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def memory_parts(work: Workload, working: int | None = None) -> dict[str, int]:
    """What the fullest chip holds at its peak. `working` replaces the estimate with a compiler's figure."""
    settings, dtype = work.settings, compute_dtype(work.settings.model.dtype, work.hardware.chip.platform)
    policy = with_lora(work.architecture, settings.lora)
    models = [policy, *[dataclasses.replace(policy, critic=True)] * (settings.loss.algorithm == "ppo")]
    states = [abstract_state(model, work.mesh, dtype) for model in models]
    gradients = bytes_per_chip(states[0].adam.mu)
    working = _working_bytes(work, dtype.itemsize, gradients) if working is None else working
    reference = (
        bytes_per_chip(states[0].params) * dtype.itemsize // 4 if settings.loss.kl and not policy.adapters else 0
    )
    parts = {
        "weights": sum(bytes_per_chip(state.params) for state in states) + reference,
        "optimiser": 0 if settings.optimizer.offload else sum(bytes_per_chip(state.adam) for state in states),
        "gradients": gradients,
        # Offloaded moments come back once the activations are gone.
        "working": max(working, 2 * gradients * settings.optimizer.offload),
    }
    if not (settings.engine.plugin or settings.sglang.servers or settings.sglang.chips):
        tensor = settings.engine_devices
        check_engine_devices(tensor, work.architecture, work.hardware.chips_on_a_host)
        sampler = parameters(work.architecture) * dtype.itemsize + int(settings.engine.cache_gb * GIB)
        parts["sampler"] = sampler // tensor
    return parts


def _working_bytes(work: Workload, size: int, gradients: int) -> int:
    """The small factors count the copies that are alive in a backward pass."""
    a, mesh, row = work.architecture, work.mesh.shape, work.row_tokens
    tokens, per_token = row // mesh["sequence"], a.experts.per_token if a.experts else 1
    projections = ((2 * a.heads + 2 * a.kv_heads) * a.head_width + 2 * per_token * a.mlp_width) // mesh["tensor"]
    layer = tokens * size * (projections + (2 + 2 * per_token * bool(a.experts)) * a.width)
    kept = a.layers * (tokens * a.width * size if work.settings.model.remat == "layers" else layer)
    layer_weights = parameters(a) // a.layers // (mesh["expert"] * mesh["tensor"]) * size
    head = 4 * (2 * a.vocabulary * a.width + 3 * 1024 * a.vocabulary + 2 * row * a.width)
    if work.hardware.chip.platform == "gpu":
        layer += 2 * row * row * (row <= MAX_FUSED_TOKENS) + 5 * layer_weights * bool(a.experts)  # The mask; the tiles.
    return int(_SLACK * (gradients + kept + head + 2 * layer + 3 * layer_weights))
