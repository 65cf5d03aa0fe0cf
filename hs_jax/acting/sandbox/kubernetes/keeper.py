"""Makes the cluster itself delete the pods of a trainer that was killed.

All of a process's pods belong to one Job, which runs nothing. The process keeps putting off that Job's deadline.
Once it stops, the Job fails and is deleted, and its pods follow their owner.
"""

import asyncio
import contextlib
import secrets
import time

from hs_jax.acting.sandbox.kubernetes.api import Api, ApiError, Resource
from hs_jax.acting.sandbox.kubernetes.manifests import keeper_job

LEASE_SECONDS = 120


class Keeper:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._job: Resource | None = None
        self._made = self._renewed = 0.0
        self._beating: asyncio.Task[None] | None = None
        self._finding: asyncio.Task[Resource] | None = None

    async def owner(self, pod: Resource) -> Resource:
        """As a pod names it. After a long silence, or a deletion by hand, it is a new Job."""
        if not self._finding or self._finding.done():  # Callers share one attempt, and its failure.
            self._finding = asyncio.create_task(self._find(pod))
        return await asyncio.shield(self._finding)

    async def close(self) -> None:
        if self._beating:
            self._beating.cancel()
        if self._job:
            await self._api.delete("jobs", self._job["name"])

    async def _find(self, pod: Resource) -> Resource:
        if self._job and time.monotonic() - self._renewed > LEASE_SECONDS / 30:
            await self._renew(self._job)
        if not self._job:
            self._made = self._renewed = time.monotonic()
            job = await self._api.create("jobs", keeper_job(f"hs-jax-{secrets.token_hex(8)}", LEASE_SECONDS, pod))
            self._job = {"apiVersion": "batch/v1", "kind": "Job"} | {k: job["metadata"][k] for k in ("name", "uid")}
        self._beating = self._beating or asyncio.create_task(self._beat(pod))
        return self._job

    async def _renew(self, job: Resource) -> None:
        now = time.monotonic()
        later = {"spec": {"activeDeadlineSeconds": round(now - self._made) + LEASE_SECONDS}}
        try:
            renewed = await self._api.request("PATCH", self._api.path("jobs", job["name"]), later)
        except ApiError as error:
            if error.status != 404:
                raise
            self._job = None
        else:
            has_ended = any(state["status"] == "True" for state in renewed["status"].get("conditions", []))
            self._job, self._renewed = None if has_ended else job, now

    async def _beat(self, pod: Resource) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 6)
            with contextlib.suppress(Exception):  # The next pod will tell of it.
                await self.owner(pod)
