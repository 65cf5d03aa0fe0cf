"""Keeps workers on the cluster's nodes as those come and go, and chooses one for each episode."""

import contextlib
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hs_jax.acting.ray.worker import Driver, Worker, code_digest
from hs_jax.acting.rollout.episode import Environment
from hs_jax.core.errors import UserError

EPISODES_PER_WORKER = 4  # They mostly wait, so a large node needs no process for each of its CPUs.
_LOOK_SECONDS = 1.0
_ASIDE_SECONDS = 600.0
_CLOSE_SECONDS = 10.0
_MAX_FAILED_STARTS = 3
_LOG = logging.getLogger(__name__)

_ACTOR: Any = ray.remote(Worker)
# It reserves no CPU, so that runs can share a cluster, and no accelerator. The caller limits the episodes.
_OPTIONS = {"num_cpus": 0, "max_concurrency": 100_000}
# Ray would take uvloop if it is installed, which bypasses the `accept` through which an agent reaches its proxy.
_PLAIN_ASYNCIO = {"env_vars": {"RAY_USE_UVLOOP": "0"}}


@dataclass(eq=False)
class Handle:
    """A worker, as the driver sees it."""

    node: str
    name: str
    actor: Any
    started: ray.ObjectRef
    prepared: dict[tuple[Environment, str], ray.ObjectRef] = field(default_factory=dict)
    episodes: set[int] = field(default_factory=set)
    has_answered: bool = False


class Nodes:
    """Any thread may call it."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = threading.RLock()
        self._workers: list[Handle] = []
        self._aside: dict[str, tuple[float, str]] = {}  # Until when, and why.
        self._failed_starts = Counter[str]()
        self._next_look, self._closed = 0.0, False
        self._look()

    def choose(self, episode: int, avoid: Collection[str]) -> Handle | None:
        """The least busy worker, if possible not on a node in `avoid`. None while there is no node with a CPU."""
        with self._lock:
            if self._closed:
                raise RuntimeError("The pool is closed.")
            if time.monotonic() >= self._next_look:
                self._look()
            if not self._workers and self._aside:
                reasons = [reason for _, reason in self._aside.values()]
                raise UserError(
                    "\n".join(["rollout.ray: no node can run episodes. See docs/scaling.md.", *reasons[:3]])
                )
            worker = min(self._workers, key=lambda one: (one.node in avoid, len(one.episodes)), default=None)
            if worker:
                worker.episodes.add(episode)
            return worker

    def lose(self, worker: Handle, reason: str, was_ready: bool) -> None:
        """Its node, if that is still there, gets another."""
        with self._lock:
            if worker not in self._workers:
                return
            self._failed_starts[worker.node] = 0 if was_ready else self._failed_starts[worker.node] + 1
            if self._failed_starts[worker.node] >= _MAX_FAILED_STARTS:
                self.set_aside(worker, f"Workers do not start there. {reason}")
            else:
                _LOG.warning(f"A worker on {worker.name} was lost. Its episodes run again.")
                self._dismiss([worker])

    def set_aside(self, worker: Handle, reason: str) -> None:
        with self._lock:
            if worker in self._workers:
                self._aside[worker.node] = time.monotonic() + _ASIDE_SECONDS, f"Node {worker.name}: {reason}"
                _LOG.warning(f"Node {worker.name} is set aside. {reason}")
                self._dismiss([other for other in self._workers if other.node == worker.node])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if closing := [worker.actor.close.remote() for worker in self._workers]:
                with contextlib.suppress(ray.exceptions.RayError):
                    ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
            self._dismiss(list(self._workers))

    def _dismiss(self, workers: list[Handle]) -> None:
        for worker in workers:
            self._workers.remove(worker)
            ray.kill(worker.actor)
        self._next_look = 0.0

    def _look(self) -> None:
        now = time.monotonic()
        alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")}
        self._aside = {node: entry for node, entry in self._aside.items() if node in alive and entry[0] > now}
        for worker in [worker for worker in self._workers if worker.node not in alive]:
            self.lose(worker, "", was_ready=True)
        cpus = {node: alive[node]["Resources"]["CPU"] for node in alive if node not in self._aside}
        present = Counter(worker.node for worker in self._workers)
        for node, count in cpus.items():
            share = self._driver.concurrency / EPISODES_PER_WORKER * count / sum(cpus.values())
            for _ in range(math.ceil(min(count, share)) - present[node]):
                there = NodeAffinitySchedulingStrategy(node, soft=False)
                actor = _ACTOR.options(runtime_env=_PLAIN_ASYNCIO, scheduling_strategy=there, **_OPTIONS).remote()
                name = f"{alive[node]['NodeManagerAddress']} ({node[:8]})"
                self._workers.append(Handle(node, name, actor, actor.start.remote(code_digest(), self._driver)))
        self._next_look = now + _LOOK_SECONDS
