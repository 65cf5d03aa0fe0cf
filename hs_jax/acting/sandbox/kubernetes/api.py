"""Requests to one namespace of the API server. kubernetes-asyncio finds the server and proves who we are."""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from hs_jax.core.errors import SandboxError, UserError

Resource = dict[str, Any]
Answer = TypeVar("Answer")

GROUPS = {"pods": "", "jobs": "batch", "networkpolicies": "networking.k8s.io"}
PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0)  # Before a request is sent again.
_SECONDS = 60
_PASSING = (0, 401, 429, 500, 502, 503, 504)
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class ApiError(SandboxError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status  # 0 if there was no answer.


class Api:
    def __init__(self, namespace: str, kubeconfig: str) -> None:
        self.namespace, self._kubeconfig = namespace, kubeconfig
        self._client: Any = None
        self._logged_in = 0.0
        self._connecting = asyncio.Lock()

    async def connect(self) -> None:
        async with self._connecting:
            if self._client:
                return
            try:
                from kubernetes_asyncio import client
            except ImportError as error:
                raise UserError("sandbox.kind=kubernetes needs a package. Run: pip install '.[kubernetes]'") from error
            self._configuration = client.Configuration()
            self._configuration.connection_pool_maxsize = 0  # Each pod holds a connection.
            await self._log_in()
            self._client = client.ApiClient(self._configuration)

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    @property
    def server(self) -> str:
        return self._configuration.host

    def path(self, kind: str, name: str = "") -> str:
        root = f"/apis/{GROUPS[kind]}/v1" if GROUPS[kind] else "/api/v1"
        return f"{root}/namespaces/{self.namespace}/{kind}/{name}".rstrip("/")

    async def request(self, method: str, path: str, body: Resource | None = None, **query: str) -> Resource:
        async def send() -> Resource:
            async with await self._send(method, path, body, query) as response:
                return await response.json()

        return await self._patiently(send)

    async def create(self, kind: str, body: Resource) -> Resource:
        """Or finds it, since an answer may be lost."""
        try:
            return await self.request("POST", self.path(kind), body, fieldValidation="Strict")
        except ApiError as error:
            if error.status != 409 or "already exists" not in str(error):
                raise
        return await self.request("GET", self.path(kind, body["metadata"]["name"]))

    async def delete(self, kind: str, name: str) -> None:
        """What cannot be deleted now goes with its owner, or when its time is up."""
        with contextlib.suppress(ApiError):
            await self.request("DELETE", self.path(kind, name), propagationPolicy="Background")

    async def wait_for_pod(self, name: str, verdict: Callable[[Resource | None], Answer | None]) -> Answer:
        """Shows `verdict` each state of the pod, or None once it is gone, until it gives an answer."""

        async def look() -> Answer | None:
            try:
                async with await self._send("GET", self.path("pods", name), None, {}) as response:
                    pod = await response.json()
            except ApiError as error:
                if error.status != 404:
                    raise
                pod = None
            if (answer := verdict(pod)) is not None or pod is None:
                return answer
            query = {"watch": "true", "fieldSelector": f"metadata.name={name}", "timeoutSeconds": str(_SECONDS // 2)}
            query["resourceVersion"] = pod["metadata"]["resourceVersion"]
            async with await self._send("GET", self.path("pods"), None, query) as response:
                async for event in (json.loads(line) async for line in response.content):
                    if event["type"] == "ERROR":  # That version is too old to watch from.
                        await asyncio.sleep(PAUSES[1])
                        break
                    if (answer := verdict(None if event["type"] == "DELETED" else event["object"])) is not None:
                        return answer
            return None

        while (answer := await self._patiently(look)) is None:
            pass
        return answer

    @contextlib.asynccontextmanager
    async def attached(self, pod: str, container: str) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """A message starts with its stream's number. The container's input ends with the connection."""
        query = {"container": container, "stdin": "true", "stdout": "true", "stderr": "true"}

        async def connect() -> aiohttp.ClientWebSocketResponse:
            # The library's own streams leave out the kubeconfig's proxy and server name.
            rest, headers = self._client.rest_client, dict[str, str]()
            await self._client.update_params_for_auth(headers, [], ["BearerToken"])
            route = {"proxy": rest.proxy, "proxy_headers": rest.proxy_headers, "server_hostname": rest.server_hostname}
            url, protocols = f"{self.server}{self.path('pods', pod)}/attach", ["v4.channel.k8s.io"]
            async with asyncio.timeout(_SECONDS):
                return await rest.pool_manager.ws_connect(
                    url, params=query, headers=headers, protocols=protocols, heartbeat=_SECONDS, **route
                )

        stream = await self._patiently(connect)
        try:
            yield stream
        finally:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stream.close(), PAUSES[1])

    async def _send(self, method: str, path: str, body: Resource | None, query: dict[str, str]) -> Any:
        response = await self._client.call_api(
            path,
            method,
            query_params=list(query.items()),
            header_params={"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {},
            body=body,
            auth_settings=["BearerToken"],
            _preload_content=False,
            _request_timeout=_SECONDS,
        )
        if response.status >= 300:
            text = await response.text(errors="replace")
            with contextlib.suppress(ValueError, KeyError, TypeError):
                text = json.loads(text)["message"]
            raise ApiError(response.status, f"Kubernetes answered {response.status}: {text[:1000]}")
        return response

    async def _patiently(self, attempt: Callable[[], Awaitable[Answer]]) -> Answer:
        await self.connect()
        for pause in (*PAUSES, None):
            sent = time.monotonic()
            try:
                return await attempt()
            except (aiohttp.ClientError, OSError) as error:
                failure = ApiError(getattr(error, "status", 0), f"{self.server} failed: {str(error) or 'no answer'}")
            except ApiError as error:
                failure = error
            if failure.status not in _PASSING or pause is None:
                break
            await asyncio.sleep(pause)
            if failure.status == 401:  # A cloud's token lasts an hour.
                await self._log_in_again(sent)
        raise failure

    async def _log_in_again(self, refused_at: float) -> None:
        """Once for all who were refused together. If it fails, so does their next attempt."""
        async with self._connecting:
            if self._logged_in < refused_at:
                with contextlib.suppress(UserError):
                    await self._log_in()
                self._logged_in = time.monotonic()

    async def _log_in(self) -> None:
        from kubernetes_asyncio import config

        own = self._configuration
        try:
            if any(map(os.path.exists, self._kubeconfig.split(os.pathsep))):
                loader = await config.load_kube_config(self._kubeconfig, client_configuration=own, persist_config=False)
                self.namespace = self.namespace or (loader.current_context or {})["context"].get("namespace", "default")
            else:
                config.load_incluster_config(own)
                self.namespace = self.namespace or _OWN_NAMESPACE.read_text().strip()
        except Exception as error:  # The library lets the errors of its parsers through.
            raise UserError(f"No cluster is known from {self._kubeconfig}, or from this pod: {error}") from error
