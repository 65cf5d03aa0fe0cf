"""Which of several processes this one is. Three variables say so; nothing is detected."""

import errno
import ipaddress
import os
import re
import socket
import time
from typing import NamedTuple

from hs_jax.core.errors import UserError
from hs_jax.core.terminal import say

_VARIABLES = ("HS_JAX_COORDINATOR", "HS_JAX_PROCESSES", "HS_JAX_PROCESS_ID")
_OWN_NAME_SECONDS = 300
PATIENCE_SECONDS = 3600  # For a host that is still starting, or downloading weights.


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
    address = re.fullmatch(r"\S+:(\d{1,5})", coordinator)
    if not (numbers and address and 0 < int(address[1]) < 1 << 16):
        found = ", ".join(f"{name}={value!r}" for name, value in zip(_VARIABLES, values, strict=True))
        raise UserError(f"Set all or none of these, to HOST:PORT, N and a number from 0 to N - 1: {found}.")
    return Cluster(coordinator, int(processes), int(process_id)) if int(processes) > 1 else None


def await_coordinator(cluster: Cluster) -> str:
    """Its address, once that can be used. JAX would crash on one that process 0 cannot bind.

    A scheduler may publish a name after its host has started, and until then may answer with the host before.
    """
    host, _, port = cluster.coordinator.rpartition(":")
    is_name = not re.fullmatch(r"[\d.]+|.*:.*", host)
    seconds = PATIENCE_SECONDS if cluster.process_id else _OWN_NAME_SECONDS
    deadline, told = time.monotonic() + seconds, False
    while True:
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            return cluster.coordinator if cluster.process_id else _bindable([str(x[4][0]) for x in found], int(port))
        except (OSError, UnicodeError) as error:
            passing = isinstance(error, socket.gaierror) or getattr(error, "errno", 0) == errno.EADDRNOTAVAIL
            if not (is_name and passing and time.monotonic() < deadline):
                raise UserError(
                    f"HS_JAX_COORDINATOR={cluster.coordinator} cannot be used: {error}. "
                    "It must name the host of process 0, and a free port there."
                ) from error
            if not told:
                say(f"Waiting up to {seconds // 60} minutes for {host} to resolve to the host of process 0.")
            told = True
        time.sleep(1)


def _bindable(hosts: list[str], port: int) -> str:
    """In numbers, since a second look-up may fail again. Those that other hosts can reach come first."""
    *better, last = sorted(map(ipaddress.ip_address, hosts), key=lambda x: (x.is_loopback, x.is_link_local, x.version))
    for ip in (*better, last):
        try:
            socket.create_server((str(ip), port), family=socket.AF_INET if ip.version == 4 else socket.AF_INET6).close()
            break
        except OSError as error:
            if ip is last or error.errno == errno.EADDRINUSE:
                raise
    return f"{ip}:{port}" if ip.version == 4 else f"[{ip}]:{port}"
