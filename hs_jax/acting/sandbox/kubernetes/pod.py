"""A sandbox that is a pod. The supervisor is its process 1, and the API server carries its standard streams."""

import asyncio
import functools
import os
import secrets
import socket
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import IO, Any, Self

import aiohttp

from hs_jax.acting.sandbox.kubernetes.api import ApiError, Resource
from hs_jax.acting.sandbox.kubernetes.cluster import Cluster, cluster_for
from hs_jax.acting.sandbox.kubernetes.manifests import MOUNTS, SANDBOX, USER, pod_manifest
from hs_jax.acting.sandbox.kubernetes.parcels import Parcel, parcels_for
from hs_jax.acting.sandbox.kubernetes.states import cause_of_loss, container_states, once_running, why_pending
from hs_jax.acting.sandbox.layout import ENVIRONMENT
from hs_jax.acting.sandbox.supervised import SupervisedSandbox
from hs_jax.acting.sandbox.supervisor.wire import CHUNK
from hs_jax.core.errors import SandboxError, UserError
from hs_jax.core.terminal import warn

START_SECONDS = 900.0  # A cluster may have to add a node, and that node to pull the image.
QUOTA_SECONDS = 300.0  # Episodes take turns, unless each holds one pod and waits for a second.
_VERDICT_SECONDS = 30.0  # For the node to report why a container has ended.
_DELETE_SECONDS = 5.0
_STDIN, _STDOUT = b"\0", b"\1"


class Pod:
    """One pod's life, on its cluster's event loop. `loss` is known before the supervisor's output ends."""

    def __init__(self, cluster: Cluster, manifest: Resource, parcels: Mapping[str, Parcel], network: bool) -> None:
        self.loss: Exception | None = None
        self.user, self.last_said = "0", ""  # Why it was pending, or the supervisor's standard error.
        self._name = f"hs-jax-{secrets.token_hex(8)}"
        self._cluster, self._api, self._manifest, self._network = cluster, cluster.api, manifest, network
        self._parcels = {parcel.name: parcel for parcel in parcels.values()}
        self._unwanted = asyncio.Event()
        self._creating: asyncio.Future[Resource] | None = None

    async def live(self, stdin: socket.socket, stdout: socket.socket) -> None:
        with stdin, stdout:
            working = asyncio.create_task(self._work(stdin, stdout))
            await _until_one_ends(working, asyncio.create_task(self._unwanted.wait()))
        # With a silent API server this goes on in the background, and so holds up no episode.
        await asyncio.wait([asyncio.wrap_future(self._cluster.loop.submit(self._delete()))], timeout=_DELETE_SECONDS)

    async def end(self) -> None:
        self._unwanted.set()

    async def _delete(self) -> None:
        if self._creating:
            await asyncio.gather(self._creating, return_exceptions=True)  # Or it could arrive after its deletion.
            await self._api.delete("pods", self._name)

    async def _work(self, stdin: socket.socket, stdout: socket.socket) -> None:
        try:
            await self._create()
            if self._parcels:
                await self._until_running(MOUNTS)
                await self._deliver()
            states = container_states(await self._until_running(SANDBOX))
            self.user = states.get(USER, {}).get("terminated", {}).get("message", self.user)
            self.last_said = await self._relay(stdin, stdout)
            async with asyncio.timeout(_VERDICT_SECONDS):
                self.loss = await self._api.wait_for_pod(self._name, cause_of_loss)
        except (aiohttp.ClientError, OSError) as error:
            self.loss = SandboxError(f"The connection to the pod was lost. {error}")
        except ApiError as error:  # An episode's status follows the exact type.
            self.loss = SandboxError(str(error))
        except Exception as error:
            self.loss = error

    async def _create(self) -> None:
        await self._api.connect()
        await self._cluster.ensure_policy(self._network)
        deadline = time.monotonic() + QUOTA_SECONDS
        while True:
            own = {"name": self._name, "ownerReferences": [await self._cluster.keeper.owner(self._manifest)]}
            manifest = self._manifest | {"metadata": self._manifest["metadata"] | own}
            self._creating = asyncio.ensure_future(self._api.create("pods", manifest))
            try:
                await asyncio.shield(self._creating)
                return
            except ApiError as error:
                is_full = "exceeded quota" in str(error)
                if not (is_full or error.status == 409) or time.monotonic() > deadline:  # 409: a race for the quota.
                    raise
                if is_full:
                    _tell_of_quota(self._api.namespace)
            await asyncio.sleep(2.0)

    async def _until_running(self, container: str) -> Resource:
        def verdict(pod: Resource | None) -> Resource | SandboxError | None:
            found = once_running(container, pod)
            self.last_said = why_pending(pod) if pod and not found else ""
            return found

        if isinstance(found := await self._api.wait_for_pod(self._name, verdict), SandboxError):
            raise found
        return found

    async def _deliver(self) -> None:
        async with self._api.attached(self._name, MOUNTS) as stream:
            await stream.send_bytes(_STDIN + " ".join(self._parcels).encode() + b"\n")
            answer = b""
            async for message in stream:
                answer += _output_in(message)
                if answer.endswith(b"\n"):
                    break
            else:
                raise ConnectionError("It had not received its mounts.")
            # Only a reader answers the server's pings, and sees the container end.
            reading = asyncio.create_task(_drain(stream))
            try:
                for parcel in map(self._parcels.__getitem__, answer.decode().split()):
                    length = await asyncio.to_thread(parcel.pack)
                    await stream.send_bytes(_STDIN + b"%d\n" % length)
                    for start in range(0, length, CHUNK):
                        await stream.send_bytes(_STDIN + parcel.read(start, CHUNK))
                        await asyncio.sleep(0)  # Other pods share this thread.
                await reading
            finally:
                reading.cancel()

    async def _relay(self, stdin: socket.socket, stdout: socket.socket) -> str:
        """Until the pod's side ends. Returns the last of what the supervisor wrote to its standard error."""
        loop, errors = asyncio.get_running_loop(), bytearray()

        async def send(stream: aiohttp.ClientWebSocketResponse) -> None:
            while data := await loop.sock_recv(stdin, CHUNK):
                await stream.send_bytes(_STDIN + data)
            await self._unwanted.wait()

        async def receive(stream: aiohttp.ClientWebSocketResponse) -> None:
            async for message in stream:
                if output := _output_in(message):
                    await loop.sock_sendall(stdout, output)
                elif isinstance(message.data, bytes) and message.data.startswith(b"\2"):
                    errors[:] = (errors + message.data[1:])[-2000:]

        async with self._api.attached(self._name, SANDBOX) as stream:
            await _until_one_ends(asyncio.create_task(send(stream)), asyncio.create_task(receive(stream)))
        return errors.decode(errors="replace")


class PodSandbox(SupervisedSandbox[Future[None]]):
    _start_seconds = QUOTA_SECONDS + START_SECONDS
    _told: Exception | None = None

    async def __aenter__(self) -> Self:
        settings, own = self._settings, self._own_image
        parcels = await asyncio.to_thread(parcels_for, settings.mounts)
        image, asks_for_user = (own.id, not own.user) if own else (settings.image, False)
        manifest = pod_manifest(settings, self.workspace, image, self._machine, parcels, asks_for_user)
        self._cluster = cluster_for(settings.namespace)
        self._pod = pod = Pod(self._cluster, manifest, parcels, settings.network)
        try:
            await super().__aenter__()
        except SandboxError as error:
            if isinstance(pod.loss, UserError):
                raise pod.loss from error
            raise SandboxError(f"{pod.loss or error} {pod.last_said}".strip()) from error
        self.image_user = pod.user
        if not self._machine:
            self.environment = ENVIRONMENT | self._image_variables()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        await super().__aexit__()
        if isinstance(self._told, SandboxError) and not any(exception):  # A tool or a reward has caught it.
            raise self._told

    def _launch(self, stdin: int, stdout: int, log: IO[bytes]) -> Future[None]:
        ends = [socket.socket(fileno=os.dup(file)) for file in (stdin, stdout)]
        for end in ends:
            end.setblocking(False)
        return self._cluster.loop.submit(self._pod.live(*ends))

    def _wait_for_exit(self, process: Future[None]) -> None:
        self._cluster.loop.submit(self._pod.end())
        process.result()

    def _loss(self) -> Exception:
        self._told = self._told or self._pod.loss or SandboxError("The pod stopped answering.")
        return self._told


def _output_in(message: aiohttp.WSMessage) -> bytes:
    return message.data[1:] if isinstance(message.data, bytes) and message.data.startswith(_STDOUT) else b""


async def _drain(stream: aiohttp.ClientWebSocketResponse) -> None:
    async for _ in stream:
        pass


async def _until_one_ends(*tasks: asyncio.Task[Any]) -> None:
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@functools.cache
def _tell_of_quota(namespace: str) -> None:
    warn(f"The quota of the namespace {namespace} is full, so episodes wait. Raise it, or lower rollout.concurrency.")
