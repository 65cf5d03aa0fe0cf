"""Runs episodes on workers. An episode comes back whole or not at all, so a lost one is simply run again."""

import asyncio
import contextlib
import itertools
import logging
import os
import secrets
import sys
import threading
import time
from collections.abc import Collection, Iterable
from pathlib import Path

import ray
from ray.exceptions import RayError, RayTaskError

from hs_jax.acting.ray.inputs import environment_inputs, harness_inputs
from hs_jax.acting.ray.nodes import Handle, Nodes
from hs_jax.acting.ray.parcels import Packer
from hs_jax.acting.ray.relay import Relay
from hs_jax.acting.ray.worker import Driver, input_digests
from hs_jax.acting.rollout.episode import Environment, EpisodeSpec
from hs_jax.acting.sandbox.kubernetes.manifests import run_name
from hs_jax.acting.tasks.judge import Judge
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import cache_folder, user_path
from hs_jax.core.trajectory.episode import Episode, Status

ATTEMPTS = 4
_NO_NODE_SECONDS = 600.0
_PREPARE_SECONDS = 1800.0
_CANCEL_SECONDS = 10.0


class RayPool:
    def __init__(self, relay: Relay, concurrency: int, judge: Judge | None = None) -> None:
        python_path = [os.path.realpath(entry) for entry in sys.path]
        home, run = str(user_path("~")), secrets.token_hex(8)
        self._nodes = Nodes(
            Driver(run, relay, concurrency, Path.cwd(), home, cache_folder(), python_path, judge, run_name())
        )
        self._numbers = itertools.count()
        self._packer, self._packing = Packer(), threading.Lock()
        self._parcels: list[list[ray.ObjectRef]] = []
        self._packed: set[Environment | str] = set()
        self._warned_at = -_NO_NODE_SECONDS

    async def run(self, spec: EpisodeSpec) -> Episode:
        if not {spec.environment, spec.harness} <= self._packed:
            await asyncio.to_thread(self._pack, spec)
        lost_on: list[str] = []
        while len(lost_on) < ATTEMPTS:
            number = next(self._numbers)
            worker = await self._choose(number, lost_on)
            try:
                if await self._prepare(worker, spec):
                    return await self._attempt(worker, number, spec)
            except RayError as error:
                lost_on.append(worker.node)
                problem = f"It was lost {ATTEMPTS} times, the last on {worker.name}. {_reason(error)}"
            finally:
                worker.episodes.discard(number)
        return spec.ended(Status.WORKER_ERROR, error=problem)

    def close(self) -> None:
        self._nodes.close()

    def _pack(self, spec: EpisodeSpec) -> None:
        """Once, so that a node that joins later gets the same files, whatever has become of them."""
        with self._packing:
            if spec.environment not in self._packed:
                input_digests(spec.environment)
                self._add_parcel(spec.environment, environment_inputs(spec.environment))
            if spec.harness not in self._packed:
                self._add_parcel(spec.harness, harness_inputs(spec.harness))

    def _add_parcel(self, key: Environment | str, paths: Iterable[Path]) -> None:
        try:
            if chunks := [ray.put(chunk) for chunk in self._packer.pack(paths)]:
                self._parcels.append(chunks)
        except OSError as error:
            raise UserError(f"rollout.ray: cannot pack a file for the nodes: {error}") from error
        self._packed.add(key)

    async def _choose(self, number: int, avoid: Collection[str]) -> Handle:
        deadline = time.monotonic() + _NO_NODE_SECONDS
        while not (worker := self._nodes.choose(number, avoid)):
            if (now := time.monotonic()) > deadline:
                raise UserError("rollout.ray: the cluster has no node with a CPU. Add one, and run this again.")
            if now > self._warned_at + _NO_NODE_SECONDS:
                self._warned_at = now
                logging.getLogger(__name__).warning("Waiting for a node with a CPU to join the Ray cluster.")
            await asyncio.sleep(1)
        return worker

    async def _prepare(self, worker: Handle, spec: EpisodeSpec) -> bool:
        """A failure here is the node's, and costs the episode no attempt."""
        need = spec.environment, spec.harness
        try:
            async with asyncio.timeout(_PREPARE_SECONDS):
                await worker.started
                if need not in worker.prepared:
                    digests = input_digests(spec.environment)
                    worker.prepared[need] = worker.actor.prepare.remote(*need, digests, list(self._parcels))
                await worker.prepared[need]
            return True
        except RayTaskError as error:
            self._nodes.set_aside(worker, _reason(error))
        except RayError as error:
            self._nodes.lose(worker, _reason(error), worker.has_answered)
        except TimeoutError:
            self._nodes.set_aside(worker, f"A worker was not ready after {_PREPARE_SECONDS:.0f} seconds.")
        return False

    async def _attempt(self, worker: Handle, number: int, spec: EpisodeSpec) -> Episode:
        try:
            episode = await worker.actor.run.remote(number, spec)
            if episode is None:
                raise RuntimeError("The pool was closed during an episode.")
            worker.has_answered = True
            if episode.grade is None and episode.status is not Status.PROMPT_TOO_LONG:
                await self._check(worker, spec.environment)
            return episode
        except asyncio.CancelledError:
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(worker.actor.cancel.remote(number), _CANCEL_SECONDS)
            raise
        except ray.exceptions.RayActorError as error:
            self._nodes.lose(worker, _reason(error), was_ready=True)
            raise

    async def _check(self, worker: Handle, environment: Environment) -> None:
        """A broken node fails fast, and so would draw ever more episodes."""
        try:
            await worker.actor.check.remote(environment)
        except RayTaskError as error:
            self._nodes.set_aside(worker, _reason(error))
            raise


def _reason(error: RayError) -> str:
    if isinstance(error, RayTaskError):
        return str(error.cause) if isinstance(error.cause, UserError) else repr(error.cause)
    return str(error).strip()[-1000:]
