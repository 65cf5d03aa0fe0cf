"""How much of a device's memory an update may spend on not computing things twice."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax.sharding import Mesh

from hs_jax.learn.forward import ACCELERATOR_CHUNK
from hs_jax.learn.state import abstract_state
from hs_jax.model.architecture import Architecture
from hs_jax.settings import Settings

_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # By the controller, in cgroup v2 and v1.


def free_device_bytes() -> int:
    """On each device of this host, now."""
    devices = jax.local_devices()
    if devices[0].platform == "cpu":
        limits = cgroup_limits(Path("/proc/self/cgroup").read_text()) if sys.platform == "linux" else ()
        used = psutil.Process().memory_info().rss
        return min([psutil.virtual_memory().available, *(limit - used for limit in limits)]) // len(devices)
    stats = [device.memory_stats() or {} for device in devices]  # Not every allocator keeps them.
    return min(x.get("bytes_limit", 0) - x.get("bytes_in_use", 0) for x in stats)


def cgroup_limits(membership: str, root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """A container or a Slurm job sees all the machine's memory, and is killed at the least of these."""
    for line in membership.splitlines():
        _, controller, group = line.split(":", 2)
        if controller in _LIMIT_FILES:
            own = Path(group.lstrip("/"))
            files = (root / controller / folder / _LIMIT_FILES[controller] for folder in (own, *own.parents))
            texts = (file.read_text().strip() for file in files if file.exists())
            yield from (int(text) for text in texts if text != "max")


def spare_bytes(free: int, settings: Settings, architecture: Architecture, mesh: Mesh, dtype: jnp.dtype) -> int:
    """Half of what the run leaves of `free`. The other half is for the layer at work, and for error in this sum."""
    state, a = abstract_state(architecture, mesh, dtype), architecture
    gradients = 2 * _bytes_per_device(state.adam.mu)  # The sum so far, and a micro-batch's own.
    held = _bytes_per_device(state) * (2 if settings.loss.algorithm == "ppo" else 1) + gradients
    if settings.loss.kl:
        held += _bytes_per_device(state.params)
    if not settings.sglang.servers:
        weights = sum(x.size for x in jax.tree.leaves(state.params)) * dtype.itemsize
        held += (weights + int(settings.engine.cache_gb * 2**30)) // settings.engine_devices
    head = 4 * a.vocabulary * (2 * a.width + 3 * ACCELERATOR_CHUNK)  # Whole, with its gradient and a chunk's logits.
    return (free - held - head) // 2


def _bytes_per_device(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
