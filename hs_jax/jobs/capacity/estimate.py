"""Memory and FLOPs by arithmetic. What stays on a chip is exact; the update's working memory is an estimate."""

import dataclasses
import math

import jax.numpy as jnp

from hs_jax.jobs.capacity.hardware import GIB
from hs_jax.jobs.capacity.workload import Workload
from hs_jax.learning.model.architecture import Architecture, with_lora
from hs_jax.learning.model.remat import activation_bytes, layer_bytes, recurrence_bytes
from hs_jax.learning.model.sharding import bytes_per_chip, rows_per_batch
from hs_jax.learning.model.weights import weight_table
from hs_jax.learning.sampler.engine import check_engine_devices
from hs_jax.learning.update.forward import ACCELERATOR_CHUNK, LOGIT_BYTES
from hs_jax.learning.update.state import TrainState, abstract_state

_SLACK = {"tpu": 1.25, "gpu": 1.05}  # For padding and fragmentation; fitted to each compiler's figures.
_WITHOUT_REMAT = 3.3  # On a GPU, all that a layer computes is this many times its matmuls' results.
_FLOAT32_BYTES = 4


def parameter_count(a: Architecture, *, active: bool = False) -> int:
    """With `active`, those that one token passes through."""
    share = a.experts.per_token / a.experts.count if active and a.experts else 1
    return round(sum(math.prod(w.shape) * (share if "experts" in w.axes else 1) for w in weight_table(a).values()))


def sequence_flops(work: Workload, tokens: int, models: int = 0) -> int:
    """Forward and backward, without what is recomputed (as in arXiv 2204.02311). By default through all models."""
    a = work.architecture
    head = a.vocabulary * a.width
    body = parameter_count(a, active=True) - (head if a.tied else 2 * head)  # Without the embedding and the head.
    attention = len(a.attention_layers) * a.heads * a.head_width * tokens
    if r := a.recurrence:  # A token reads its state twice, and writes it once.
        attention += len(a.recurrent_layers) * 3 * r.value_heads * r.key_width * r.value_width
    models = models or (2 if work.settings.loss.algorithm == "ppo" else 1)
    return 6 * (models * (body + attention) + head) * tokens


def micro_batch_flops(work: Workload) -> int:
    """Over full rows that share nothing."""
    return sequence_flops(work, work.row_tokens) * rows_per_batch(work.mesh)


def abstract_states(work: Workload) -> list[TrainState]:
    """The policy's, and for PPO the critic's."""
    policy = with_lora(work.architecture, work.settings.lora)
    critics = [dataclasses.replace(policy, critic=True)] * (work.settings.loss.algorithm == "ppo")
    return [abstract_state(architecture, work.mesh, work.dtype) for architecture in (policy, *critics)]


def memory_parts(work: Workload, working: int | None = None) -> dict[str, int]:
    """What the fullest chip holds at its peak. `working` replaces the estimate with a compiler's figure."""
    settings, dtype, states = work.settings, work.dtype, abstract_states(work)
    policy = states[0]
    weights = sum(bytes_per_chip(state.params) for state in states)
    if settings.loss.kl and not policy.params.architecture.adapters:  # The reference, in the compute dtype.
        weights += bytes_per_chip(policy.params) * dtype.itemsize // _FLOAT32_BYTES
    optimiser, gradients = sum(bytes_per_chip(state.adam) for state in states), bytes_per_chip(policy.adam.mu)
    if working is None:
        working = _working_bytes(work, dtype, gradients)
    if settings.optimizer.offload:  # One model's two moments come back once the activations are gone.
        optimiser, working = 0, max(working, 2 * gradients)

    parts = {"weights": weights, "optimiser": optimiser, "gradients": gradients, "working": working}
    if work.samples_on_trainer:
        parts["sampler"] = _sampler_bytes(work, dtype.itemsize)
    return parts


def _sampler_bytes(work: Workload, itemsize: int) -> int:
    """The embedded engine's copy of the weights, and its cache."""
    devices = work.settings.engine_devices
    check_engine_devices(devices, work.architecture, work.hardware.chips_on_a_host)
    return (parameter_count(work.architecture) * itemsize + int(work.settings.engine.cache_gb * GIB)) // devices


def _working_bytes(work: Workload, dtype: jnp.dtype, gradients: int) -> int:
    """The small factors count the copies that are alive in a backward pass."""
    a, mesh, row, itemsize = work.architecture, work.mesh.shape, work.row_tokens, dtype.itemsize
    batch = (a, work.mesh, row * rows_per_batch(work.mesh), dtype)
    layer, recurrence = sum(layer_bytes(*batch)), recurrence_bytes(*batch[:3])
    if work.settings.model.remat == "none":
        kept = a.layers * layer + len(a.recurrent_layers) * recurrence * 2 // 3  # The rest are gradients.
    elif work.settings.model.remat == "keep_matmuls":
        kept, _ = activation_bytes(*batch)
    else:
        kept = a.layers * (row // mesh["sequence"]) * a.width * itemsize
    layer_weights = parameter_count(a) // a.layers // (mesh["expert"] * mesh["tensor"]) * itemsize
    head_gradient = _FLOAT32_BYTES * a.vocabulary * a.width
    head = 2 * head_gradient + LOGIT_BYTES * ACCELERATOR_CHUNK * a.vocabulary + 2 * _FLOAT32_BYTES * row * a.width
    if a.experts and work.settings.model.kernels == "portable":  # Each tile has a copy of its expert's matrices.
        layer += 5 * layer_weights
    if work.hardware.chip.platform == "tpu":
        return int(_SLACK["tpu"] * (gradients + kept + head + 2 * layer + recurrence + 3 * layer_weights))

    # The GPU compiler copies sharded weights into the layout in which it gathers them. Logits are gone by the time
    # that the layers' gradients are computed.
    copies = gradients if work.trainer_chips > 1 else 0
    activations = kept * _WITHOUT_REMAT if work.settings.model.remat == "none" else kept
    busiest = max(head, head_gradient + 2 * layer + recurrence + 2 * layer_weights)
    return int(_SLACK["gpu"] * (gradients + copies + activations + busiest))
