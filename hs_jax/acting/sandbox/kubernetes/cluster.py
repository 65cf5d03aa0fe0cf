"""A process's one connection to a cluster. It has a thread of its own, so a busy trainer keeps its pods."""

import asyncio
import concurrent.futures.thread  # noqa: F401
import contextlib
import os
import threading
from pathlib import Path

from hs_jax.acting.sandbox.kubernetes.api import Api
from hs_jax.acting.sandbox.kubernetes.keeper import Keeper
from hs_jax.acting.sandbox.kubernetes.manifests import network_policy
from hs_jax.core.background import BackgroundLoop
from hs_jax.core.errors import SandboxError

_CLOSING_SECONDS = 5.0


class Cluster:
    def __init__(self, namespace: str, kubeconfig: str) -> None:
        self.loop, self.api = BackgroundLoop("kubernetes"), Api(namespace, kubeconfig)
        self.keeper = Keeper(self.api)
        self._policies, self._checking = set[bool](), asyncio.Lock()

    async def ensure_policy(self, network: bool) -> None:
        """It stays for good: were it to go with a run, that run's last pods would have a network for a moment."""
        async with self._checking:
            if network not in self._policies:
                wanted = network_policy(network)
                if (await self.api.create("networkpolicies", wanted))["spec"] != wanted["spec"]:
                    raise SandboxError(f"The network policy {wanted['metadata']['name']} was changed. Delete it.")
                self._policies.add(network)

    def close(self) -> None:
        async def leave() -> None:
            with contextlib.suppress(Exception):  # The keeper's deadline will do it.
                await asyncio.wait_for(self.keeper.close(), _CLOSING_SECONDS)
            await self.api.close()

        self.loop.submit(leave()).result()
        self.loop.close()


_CLUSTERS: dict[tuple[str, str], Cluster] = {}
_LOCK = threading.Lock()


def cluster_for(namespace: str) -> Cluster:
    key = namespace, os.environ.get("KUBECONFIG") or str(Path.home() / ".kube/config")
    with _LOCK:
        if key not in _CLUSTERS:
            _CLUSTERS[key] = Cluster(*key)
            # A request needs a pool of threads. Those close before `atexit` runs, and after this.
            threading._register_atexit(close_clusters)  # type: ignore[attr-defined]
        return _CLUSTERS[key]


def close_clusters() -> None:
    with _LOCK:
        while _CLUSTERS:
            _CLUSTERS.popitem()[1].close()
