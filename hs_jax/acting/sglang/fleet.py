"""Several SGLang servers as one engine. A server gets requests only while it is known to hold the current weights.

All state belongs to one event loop in the background, so any thread may call in, also during a `publish`.
"""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

from hs_jax.acting.sglang import replica
from hs_jax.acting.sglang.client import RETRIES, RefusedError, ServerError, SglangClient
from hs_jax.acting.sglang.exports import Exports
from hs_jax.acting.sglang.replica import Release, Replica, Terms, UnfitError
from hs_jax.acting.sglang.wire import has_stray_placeholder
from hs_jax.core.background import BackgroundLoop, wait_for
from hs_jax.core.errors import ContextOverflowError, EngineError, UserError
from hs_jax.core.protocols import Sample, SampleRequest

_REMEMBERED_GROUPS = 4096


class Fleet:
    def __init__(
        self, clients: Sequence[SglangClient], exports: Exports, terms: Terms, warn: Callable[[str], None]
    ) -> None:
        self._servers = [Replica(client, terms, warn) for client in clients]
        self._exports, self._terms, self._warn = exports, terms, warn
        self._release: Release | None = None
        self._homes: dict[str, Replica] = {}  # By group, the most recently used last.
        self._tending: list[asyncio.Task[None]] = []
        self._change = asyncio.Event()
        self._down_since: float | None = None
        self._switching = self._closed = False
        self._loop = BackgroundLoop("sglang")

    async def generate(self, request: SampleRequest) -> Sample:
        if self._closed or self._release is None:
            raise EngineError("The engine is closed." if self._closed else "The engine has no weights yet.")
        try:
            return await asyncio.wrap_future(self._loop.submit(self._generate(request)))
        except asyncio.CancelledError:
            if self._closed and (task := asyncio.current_task()) and not task.cancelling():
                raise EngineError("The engine is closed.") from None
            raise

    def publish(self, weights: Any, version: int) -> None:
        """Sampling goes on during the export. Then requests in flight start again, on the new weights."""
        if self._closed:
            raise EngineError("The engine is closed.")
        label = f"{version}-{secrets.token_hex(4)}"
        release = Release(label, self._exports.write(weights, label), self._terms.probe.trainer_logprobs())
        self._exports.remove(keep=wait_for(self._loop.submit(self._switch(release))))

    def float32_servers_that_gave(self, logprob: float) -> list[str]:
        """With the current weights."""
        return [server.url for server in self._servers if server.in_float32 and logprob in server.logprobs]

    def close(self) -> None:
        self._closed = True
        self._loop.close()
        self._exports.remove()

    async def _generate(self, request: SampleRequest) -> Sample:
        if has_stray_placeholder(request):  # The policy's doing, so its episode must be scored.
            raise ContextOverflowError("The model wrote an image's placeholder, which SGLang would take for an image.")
        failures: Counter[Replica] = Counter()
        while True:
            await self._until(lambda: not self._switching and bool(self._serving()))
            server, release = self._route(request.group, failures), self._release
            assert release is not None
            attempt = asyncio.create_task(server.sample(request, release))
            server.requests.add(attempt)
            try:
                await asyncio.wait([attempt])
            finally:
                server.requests.remove(attempt)
                attempt.cancel()
            if not (attempt.cancelled() or attempt.exception()):
                return attempt.result()
            if release is not self._release:
                continue  # New weights cut it short, which is no failure.
            error = server.problem if attempt.cancelled() else attempt.exception()
            if isinstance(error, RefusedError) and error.status not in (401, 404):
                raise EngineError(str(error))
            if not attempt.cancelled():  # Its other requests run on, but it gets no more until it is checked.
                server.serves = None
                server.wake.set()
            failures[server] += 1
            if failures.total() >= RETRIES + len(self._servers):
                raise EngineError(f"A request failed {failures.total()} times. {error}")

    def _route(self, group: str, failures: Counter[Replica]) -> Replica:
        """The group's home, unless that is out or has failed this request. A new home is the least busy server."""
        serving = self._serving()
        if (server := self._homes.pop(group, None)) not in serving or failures[server]:
            groups = Counter(self._homes.values())
            server = min(serving, key=lambda server: (failures[server], len(server.requests), groups[server]))
        if group:
            self._homes[group] = server
        if len(self._homes) > _REMEMBERED_GROUPS:
            del self._homes[next(iter(self._homes))]
        return server

    async def _switch(self, release: Release) -> list[Path]:
        """Waits for every server that is not known to be out. Returns the exports that are still needed."""
        first = self._release is None
        self._release, self._switching, self._down_since = release, True, time.monotonic()
        self._homes.clear()  # So are the caches.
        for server in self._servers:
            server.recall()
            del server.logprobs[:]
            server.wake.set()
        if first:
            self._tending = [asyncio.create_task(self._tend(server)) for server in self._servers]

        def settled() -> bool:
            if first and all(isinstance(server.problem, UnfitError) for server in self._servers):
                raise EngineError(self._why_none("No server can be used."))
            return bool(self._serving()) and all(s.problem or s.serves is release for s in self._servers)

        try:
            await self._until(settled)
        except EngineError as error:
            raise UserError(f"sglang.servers: {error}") if first else error from None
        finally:
            self._switching = False
            self._announce()
        return [release.folder, *(server.loading.folder for server in self._servers if server.loading)]

    async def _tend(self, server: Replica) -> None:
        """Brings a server in, watches it, and does so again after each fault and each release."""
        while release := self._release:
            server.wake.clear()
            was_out = server.problem
            try:
                await server.admit(release)
                if was_out:
                    self._warn(f"{server.url} was out, and now serves.")
                self._announce()
                await _unless_woken(server, server.watch(release))
            except Exception as raised:  # Whatever it is, an update must not wait for this server.
                error = raised if isinstance(raised, ServerError) else ServerError(f"{server.url}: {raised!r}")
                if type(error) is not type(server.problem):
                    self._warn(f"A server is left out until it recovers. {error}")
                server.drop(error)
                self._announce()
                await _unless_woken(server, asyncio.sleep(replica.CHECK_SECONDS))

    def _serving(self) -> list[Replica]:
        return [server for server in self._servers if server.serves is self._release]

    def _announce(self) -> None:
        self._down_since = None if self._serving() else self._down_since or time.monotonic()
        self._change.set()
        self._change = asyncio.Event()

    async def _until(self, ready: Callable[[], bool]) -> None:
        """The limit counts from when the last server went, so requests do not each wait it out in turn."""
        while not ready():
            if self._down_since and time.monotonic() - self._down_since > self._terms.seconds:
                raise EngineError(self._why_none(f"No server was ready in sglang.seconds={self._terms.seconds:g}."))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(self._terms.seconds, replica.CHECK_SECONDS)):
                    await self._change.wait()

    def _why_none(self, headline: str) -> str:
        return "\n  ".join([headline, *(str(s.problem or f"{s.url} is still loading.") for s in self._servers)])


async def _unless_woken(server: Replica, work: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(work), asyncio.create_task(server.wake.wait())]
    try:
        for done in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            done.result()
    finally:
        for task in tasks:
            task.cancel()
