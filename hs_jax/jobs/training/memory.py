"""How much of a device's memory an update may spend on not computing things twice."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import psutil
from jax.sharding import Mesh

from hs_jax.core.settings import Settings
from hs_jax.learning.model.architecture import Architecture
from hs_jax.learning.model.sharding import bytes_per_chip
from hs_jax.learning.model.weights import weight_table
from hs_jax.learning.update.forward import ACCELERATOR_CHUNK, LOGIT_BYTES
from hs_jax.learning.update.state import abstract_state

_USABLE_SHARE = 0.9  # The rest is for fragmentation, and for error in the sums here.
_HOST_SHARE = 0.75  # The rest is for sandboxes and other programs.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # By the controller, in cgroup v2 and v1.


def free_device_bytes() -> int:
    """On each device of this host, now."""
    devices = jax.local_devices()
    if devices[0].platform == "cpu":
        limits = cgroup_limits(Path("/proc/self/cgroup").read_text()) if sys.platform == "linux" else ()
        used = psutil.Process().memory_info().rss
        free = min([psutil.virtual_memory().available, *(limit - used for limit in limits)])
        return int(_HOST_SHARE * free / len(devices))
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
    """What the run leaves of `free` for activations."""
    if settings.engine.deterministic:  # Keeping and recomputing round differently, and free memory varies.
        return 0
    state, a = abstract_state(architecture, mesh, dtype), architecture
    gradients = 2 * bytes_per_chip(state.adam.mu)  # The sum so far, and a micro-batch's own.
    held = bytes_per_chip(state) * (2 if settings.loss.algorithm == "ppo" else 1) + gradients
    if settings.loss.kl:
        held += bytes_per_chip(state.params)
    if not (settings.sglang.servers or settings.sglang.chips):
        weights = sum(x.size for x in jax.tree.leaves(state.params)) * dtype.itemsize
        held += (weights + int(settings.engine.cache_gb * 2**30)) // settings.engine_devices
    if mesh.size > 1:  # Gathered, at most in float32, each with its gradient: the embedding, the head and one layer.
        layer = sum(math.prod(w.shape) for w in weight_table(a).values() if w.stacked) // (
            a.layers * mesh.shape["expert"]
        )
        held += 2 * 4 * (2 * a.vocabulary * a.width + layer)
    logits = LOGIT_BYTES * ACCELERATOR_CHUNK * a.vocabulary
    return int(_USABLE_SHARE * free) - held - logits
