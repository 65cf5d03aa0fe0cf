"""Which chips train and which sample, as the launchers divide them. A name counts every chip that is paid for.

The servers' GPUs come out of the number in the name. A TPU slice cannot be divided, so each server has a slice of one
host, and these follow a plus: `v5p-32+v5p-8`, or `v5p-32+2xv5p-8` for two.
"""

import math
from typing import NamedTuple

from hs_jax.core.errors import UserError
from hs_jax.jobs.capacity.hardware import Hardware


class Allocation(NamedTuple):
    name: str
    total: int
    trainer: int
    servers: int

    @property
    def idle(self) -> int:
        return self.total - self.trainer - self.servers


def allocate(hardware: Hardware, servers: int) -> Allocation:
    chip = hardware.chip
    if chip.platform == "tpu":
        hosts, host = math.ceil(servers / chip.joined), next(x for x in hardware.sizes if x.chips == chip.joined)
        name = str(hardware) + {0: "", 1: f"+{host}"}.get(hosts, f"+{hosts}x{host}")
        return Allocation(name, hardware.chips + hosts * host.chips, hardware.chips, servers)
    if (left := hardware.chips - servers) < 1:
        raise UserError(f"sglang.chips={servers} leaves the trainer none of {hardware}. Lower it.")
    # On several machines the trainer takes whole ones, as launch/slurm.sbatch does. If some GPUs must be idle anyway,
    # it gets a power of two, since a weight that its devices do not divide is held whole by each.
    is_usable = left <= chip.alone or left % chip.joined == 0
    return Allocation(str(hardware), hardware.chips, left if is_usable else 2 ** (left.bit_length() - 1), servers)


def without_idle_gpus(hardware: Hardware, servers: int) -> Hardware:
    idle = allocate(hardware, servers).idle if hardware.chip.platform == "gpu" else 0
    return Hardware(hardware.family, hardware.size - idle)


def larger(hardware: Hardware, servers: int) -> list[Hardware]:
    """Those worth trying, smallest first: a usual machine, or whole machines for the trainer beside the servers."""
    sizes = [other for other in hardware.sizes if other.size > hardware.size]
    if hardware.chip.platform == "tpu":
        return sizes
    usual = (other for other in sizes if other.size > servers)
    return [x for x in usual if x.size in (2, 4, 8) or (x.size - servers) % hardware.chip.joined == 0]
