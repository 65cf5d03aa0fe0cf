"""Training on several hosts. Process 0 leads: it runs the loop, and the others repeat its calls to the learner.

Between calls the followers wait on the coordinator's key-value store, because a collective would time out during a
long rollout. A call's arguments then travel over the accelerators' own links.
"""

import contextlib
import functools
import itertools
import json
import pickle
import signal
import zlib
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax._src.distributed import global_state  # The store has no public name; Orbax reaches it this way too.
from jax.experimental import multihost_utils

from hs_jax.core.errors import EngineError, UserError
from hs_jax.jobs.setup.devices import checked_backend
from hs_jax.jobs.training.hosts.cluster import PATIENCE_SECONDS, Cluster, await_coordinator
from hs_jax.jobs.training.hosts.termination import Terminated

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_CHUNK_BYTES = (1 << 16, 1 << 24)  # Two sizes, so that two programs carry every message.
_STOP = "hs_jax/stop"
_ENDS: tuple[type[BaseException], ...] = (UserError, EngineError, KeyboardInterrupt)  # Each has its exit status.
_messages, _barriers = itertools.count(), itertools.count()


def join(cluster: Cluster) -> None:
    if jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
    cluster = cluster._replace(coordinator=await_coordinator(cluster))
    jax.distributed.initialize(
        *cluster,
        cluster_detection_method="deactivate",  # It would ask a cloud's metadata server.
        coordinator_bind_address=cluster.coordinator,
        initialization_timeout=PATIENCE_SECONDS,
        shutdown_timeout_seconds=60,
    )
    checked_backend()  # The processes describe their devices to each other now, while all are here.


@contextlib.contextmanager
def leading() -> Iterator[None]:
    """Ends the followers as the leader ends."""
    try:
        yield
    except BaseException as error:
        kind = next((kind for kind in _ENDS if isinstance(error, kind)), type(error))
        _post({"end": kind.__name__, "why": str(error)})
        raise
    _post({"end": ""})


def follow(learner: object) -> None:
    def ask_the_leader_to_stop(number: int, _frame: object) -> None:
        if number == signal.SIGINT:  # Only the first Ctrl-C waits.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        _store().key_value_set(_STOP, "1", allow_overwrite=True)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, ask_the_leader_to_stop)
    while "end" not in (message := _next_message()):
        method, arguments, keywords = pickle.loads(zlib.decompress(_broadcast(bytes(message["bytes"]))))
        getattr(learner, method)(*arguments, **keywords)
    if message["end"] == Terminated.__name__:
        raise Terminated
    if message["end"]:
        kind = next((kind for kind in _ENDS if kind.__name__ == message["end"]), RuntimeError)
        raise kind(f"Process 0 stopped: {message['why']}")


def is_leader() -> bool:
    """Not `jax.process_index()`, which on a TPU follows the wiring and may name another host."""
    return global_state.process_id == 0


def on_every_host(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Such a method takes arguments that pickle, and calls no other such method."""

    @functools.wraps(method)
    def announced(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if jax.process_count() > 1 and is_leader():
            payload = zlib.compress(pickle.dumps((method.__name__, arguments[1:], keywords)), level=1)
            _post({"bytes": len(payload)})
            _broadcast(payload)
        return method(*arguments, **keywords)

    return announced


def wait_for_all_hosts() -> None:
    if jax.process_count() > 1:
        _store().wait_at_barrier(f"hs_jax/barrier/{next(_barriers)}", 1000 * PATIENCE_SECONDS)


def a_follower_was_told_to_stop() -> bool:
    return jax.process_count() > 1 and _read(_STOP, milliseconds=10) is not None


def _store() -> Any:
    return global_state.client


def _post(message: dict[str, Any]) -> None:
    _store().key_value_set(f"hs_jax/message/{next(_messages)}", json.dumps(message))


def _next_message() -> dict[str, Any]:
    key = f"hs_jax/message/{next(_messages)}"
    while (text := _read(key, milliseconds=1000)) is None:  # In short waits, between which signals are handled.
        pass
    return json.loads(text)


def _read(key: str, milliseconds: int) -> str | None:
    try:
        return _store().blocking_key_value_get(key, milliseconds)
    except jax.errors.JaxRuntimeError as error:
        if "DEADLINE_EXCEEDED" not in str(error):
            raise
        return None


def _broadcast(payload: bytes) -> bytes:
    """Process 0's bytes. The others pass as many of their own."""
    size = _CHUNK_BYTES[len(payload) > 16 * _CHUNK_BYTES[0]]
    chunks = np.frombuffer(payload + bytes(-len(payload) % size), np.int32).reshape(-1, size // 4)
    return b"".join(multihost_utils.broadcast_one_to_all(chunk, is_leader()).tobytes() for chunk in chunks)[
        : len(payload)
    ]
