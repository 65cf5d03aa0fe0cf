"""Which of several processes this one is. Three variables say so; nothing is detected."""

import os
import re
from typing import NamedTuple

from hs_jax.core.errors import UserError

_VARIABLES = ("HS_JAX_COORDINATOR", "HS_JAX_PROCESSES", "HS_JAX_PROCESS_ID")


class Cluster(NamedTuple):
    coordinator: str  # HOST:PORT, where process 0 listens.
    processes: int
    process_id: int


def read_cluster() -> Cluster | None:
    """None for a run of one process."""
    coordinator, processes, process_id = values = [os.environ.get(name, "") for name in _VARIABLES]
    if not any(values):
        return None
    numbers = processes.isdecimal() and process_id.isdecimal() and int(process_id) < int(processes)
    if not (numbers and re.fullmatch(r"\S+:\d+", coordinator)):
        found = ", ".join(f"{name}={value!r}" for name, value in zip(_VARIABLES, values, strict=True))
        raise UserError(f"Set all or none of these, to HOST:PORT, N and a number from 0 to N - 1: {found}.")
    return Cluster(coordinator, int(processes), int(process_id)) if int(processes) > 1 else None
