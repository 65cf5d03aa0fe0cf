"""Joins a running Ray cluster. It never starts one."""

import contextlib
import importlib.util
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator

from hs_jax.acting.sglang.wire import is_loopback
from hs_jax.core.errors import UserError

_CONNECT_SECONDS = 10


def check_address(address: str) -> str:
    """Returns the host. Ray itself would try a wrong address for many minutes."""
    host, _, port = address.rpartition(":")
    if not (host := host.strip("[]")) or "/" in host or not port.isdecimal() or int(port) > 65_535:
        raise UserError(f"rollout.ray={address} is not the HOST:PORT of a Ray head, such as 127.0.0.1:6379.")
    if not importlib.util.find_spec("ray"):
        raise UserError("rollout.ray needs Ray. In a clone of hs_jax, run: pip install '.[ray]'")
    if not is_loopback(host):
        _require_token(host)
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UserError(f"rollout.ray: nothing answers at {address} ({error}). See docs/scaling.md#ray.") from error
    return host


@contextlib.contextmanager
def connected(address: str) -> Iterator[str]:
    """Yields this machine's address in the cluster. A connection that the caller has made stays as it is."""
    if is_loopback(check_address(address)):  # Or Ray puts the machine's outward address in its place.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # Under `uv run` it would upload the whole working folder.
    import ray  # It reads those as it loads.

    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(_keeping_sigterm())
            stack.callback(ray.shutdown)
            try:
                with _keeping_sigterm():
                    ray.init(address, logging_level=logging.ERROR)
            except Exception as error:
                advice = "This machine must be one of its nodes, and have its token. See docs/scaling.md#ray."
                raise UserError(f"rollout.ray: cannot join the cluster at {address}: {error}\n{advice}") from error
        if not is_loopback(host := ray.util.get_node_ip_address()):
            _require_token(host)
        yield host


def _require_token(host: str) -> None:
    if (mode := os.environ.get("RAY_AUTH_MODE", "token")).lower() != "token":
        raise UserError(
            f"rollout.ray: {host} is beyond loopback, so the cluster needs a token, but RAY_AUTH_MODE is {mode}. "
            "Set it to token, here and on every node. See docs/scaling.md#ray."
        )


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray replaces the handler as it starts and as it ends. Training needs its own, to save before it stops."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
