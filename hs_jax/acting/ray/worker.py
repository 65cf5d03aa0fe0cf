"""The Ray actor: one process that runs many episodes at once."""

import asyncio
import contextlib
import functools
import hashlib
import importlib
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import ray

from hs_jax.acting.chat.factory import make_budget
from hs_jax.acting.harness.external.agent import ExternalHarness
from hs_jax.acting.harness.external.install import is_installed
from hs_jax.acting.harness.factory import make_harness
from hs_jax.acting.ray.parcels import Depot
from hs_jax.acting.ray.relay import Relay
from hs_jax.acting.rollout.episode import Environment, EpisodeSpec, run_episode
from hs_jax.acting.rollout.pool import warning_if_blocked
from hs_jax.acting.sandbox.doctor import require_sandbox
from hs_jax.acting.sandbox.factory import image_digest, with_task_image
from hs_jax.acting.sandbox.kubernetes.manifests import name_run
from hs_jax.acting.sglang.client import ServerError
from hs_jax.acting.tasks.attempt import preview_attempt
from hs_jax.acting.tasks.catalog import open_catalog
from hs_jax.acting.tasks.judge import Judge
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import CACHE_VARIABLE, cache_folder, read_from_copies, shipped_folder
from hs_jax.core.plugins import load_plugin
from hs_jax.core.trajectory.episode import Episode, Status

_PACKAGE = Path(__file__).parents[2]
_DYING_SECONDS = 2.0
_HEALTH_SECONDS = 60.0


class Driver(NamedTuple):
    """What a worker must know of the process that it works for."""

    run: str
    relay: Relay
    concurrency: int
    folder: Path
    home: str
    cache: Path
    python_path: list[str]
    judge: Judge | None = None
    label: str = ""  # Of its pods.


@functools.cache
def code_digest() -> str:
    files = [path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".jinja", ".toml")]
    files = [path for path in files if path.parent.name not in ("configs", "sandboxes")]  # Only a wheel has them here.
    files = [*sorted(files), *sorted(shipped_folder("sandboxes").glob("*.toml"))]
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, files))).hexdigest()


@functools.cache
def input_digests(environment: Environment) -> dict[str, str]:
    """Of what a node finds by name, and so might find otherwise than the driver. Each key says what that is."""
    catalog = open_catalog(environment.suites, environment.tasks)
    sandboxes = [with_task_image(environment.sandbox, image) for image in ("", *sorted(catalog.images))]
    images = {f"The image {sandbox.image}": image_digest(sandbox) for sandbox in sandboxes}
    catalog.fingerprint()
    tasks = hashlib.sha256(ascii(catalog.digests).encode()).hexdigest()
    return {f"What {environment.suites} gives as tasks": tasks, **images}


class Worker:
    """A method that finds this node unfit raises, and its message says why."""

    def __init__(self) -> None:
        os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")  # Whatever a plugin may import.
        self._running: dict[int, asyncio.Task[Episode]] = {}
        self._cancelled: set[int] = set()
        self._checked: set[Environment] = set()
        self._preparing = asyncio.Lock()
        self._cleanup = contextlib.ExitStack()

    async def start(self, digest: str, driver: Driver) -> None:
        if digest != code_digest():
            raise UserError(f"Its hs_jax, in {_PACKAGE}, differs from the driver's.")
        self._relay, self._judge = driver.relay, driver.judge
        name_run(driver.label)
        self._depot = self._cleanup.enter_context(contextlib.closing(Depot(cache_folder() / "ray" / driver.run)))
        self._cleanup.enter_context(warning_if_blocked())
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * driver.concurrency + 1))
        root = self._depot.root
        read_from_copies(root, driver.home)
        os.environ[CACHE_VARIABLE] = str(driver.cache)  # For its installed agents.
        sys.path[:0] = [f"{root}{entry}" for entry in driver.python_path]
        (folder := Path(f"{root}{driver.folder}")).mkdir(parents=True, exist_ok=True)
        os.chdir(folder)

    async def prepare(
        self,
        environment: Environment,
        harness: str,
        digests: dict[str, str],
        parcels: Sequence[Sequence[ray.ObjectRef]],
    ) -> None:
        async with self._preparing:
            for number, chunks in enumerate(parcels):
                await asyncio.to_thread(self._depot.unpack, number, (chunk.future().result() for chunk in chunks))
            await asyncio.to_thread(_load, environment, harness, digests)
            if environment not in self._checked:
                await self.check(environment)
                self._checked.add(environment)

    async def check(self, environment: Environment) -> None:
        await require_sandbox(
            environment.sandbox, open_catalog(environment.suites, environment.tasks).uses_sandbox_image
        )
        try:
            await self._relay.call("/health", seconds=_HEALTH_SECONDS)
        except ServerError as error:
            raise UserError(f"It cannot reach the driver. {error}") from error

    async def run(self, number: int, spec: EpisodeSpec) -> Episode | None:
        """None if it was cancelled."""
        if number in self._cancelled:
            return None
        running = self._running[number] = asyncio.create_task(run_episode(spec, self._relay, self._judge))
        await asyncio.wait([running])
        del self._running[number]
        if running.cancelled():
            return None
        if running.result().status is Status.SANDBOX_LOST:
            # That is scored as the policy's doing. But a node that shuts down may end sandboxes before their worker.
            await asyncio.sleep(_DYING_SECONDS)
        return running.result()

    async def cancel(self, number: int) -> None:
        """Returns when the sandbox is gone. It can overtake the call that it cancels."""
        self._cancelled.add(number)
        if running := self._running.get(number):
            running.cancel()
            await asyncio.wait([running])

    async def close(self) -> None:
        await asyncio.gather(*map(self.cancel, list(self._running)))
        self._cleanup.close()


def _load(environment: Environment, name: str, digests: dict[str, str]) -> None:
    """All that an episode will load, so that what is missing is one error."""
    importlib.invalidate_caches()
    for what, digest in input_digests(environment).items():
        if digests.get(what) != digest:
            raise UserError(f"{what} there differs from the driver's.")
    make_budget(environment.template, environment.rollout)
    catalog = open_catalog(environment.suites, environment.tasks)
    for first, *_ in catalog.by_set(catalog.entries).values():
        preview_attempt(catalog, first, environment.tools)
    if environment.rollout.chat:
        load_plugin(environment.rollout.chat)
    harness = make_harness(name, environment.harnesses, environment.tools)
    if isinstance(harness, ExternalHarness) and not is_installed(harness.definition.install):
        raise UserError(f"The driver has not installed {name} for its kind of CPU.")
