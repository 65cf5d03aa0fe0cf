"""One server of a fleet: giving it weights, checking that it has them, and sampling from those only."""

import array
import asyncio
import contextlib
import functools
import itertools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hs_jax.acting.sglang.client import TOKEN_VARIABLE, RefusedError, ServerError, SglangClient
from hs_jax.acting.sglang.probe import Probe
from hs_jax.acting.sglang.routes import ROUTES_FLAG, Routing, read_routes
from hs_jax.acting.sglang.sizing import context_length_for
from hs_jax.core.protocols import Sample, SampleRequest
from hs_jax.core.trajectory.routes import UNROUTED, pack_routes

CHECK_SECONDS = 5.0
ANSWER_SECONDS = 30.0  # For calls that do no work. SGLang's own health check gives up after 20.
_MISSED_CHECKS = 6  # A server also misses them while it compiles.
_FLUSH_TRIES = 20
_ADVICE = {
    401: f"Set ${TOKEN_VARIABLE} to the server's --api-key.",
    403: f"Start PyTorch SGLang with SGLANG_ADMIN_API_KEY=${TOKEN_VARIABLE}, also on loopback.",
    404: "Start SGLang-JAX with launch/sglang_jax_server.py.",
}


@dataclass(frozen=True)
class Release:
    label: str  # The version and a random suffix, so that no other run's or restarted server's label equals it.
    folder: Path
    trainer_logprobs: Sequence[float] | None  # Of the probe.


@dataclass(frozen=True)
class Terms:
    """What a run asks of every server."""

    max_tokens: int
    spare_ids: range  # Rows of the head that are no token.
    probe: Probe
    seconds: float
    routing: Routing | None = None  # If samples are to have routes.


class UnfitError(ServerError):
    """The server is up, but was started in a way that waiting will not mend."""


class Replica:
    def __init__(self, client: SglangClient, terms: Terms, warn: Callable[[str], None]) -> None:
        self.serves: Release | None = None
        self.loading: Release | None = None
        self.problem: ServerError | None = None
        self.requests: set[asyncio.Task[Sample]] = set()
        self.wake = asyncio.Event()
        self.url = client.url
        self.in_float32 = True  # Unless it says otherwise.
        self.logprobs = array.array("f")  # All that it sampled with the current weights, to trace a wrong one.
        self._client, self._terms = client, terms
        self._warn_once = functools.cache(warn)
        self._greeted = self._records_routes = False
        self._loaded: Release | None = None

    async def sample(self, request: SampleRequest, release: Release) -> Sample:
        routing = self._terms.routing
        # Stock SGLang-JAX crashes if it is asked for routes that it does not record.
        with_routes = routing is not None and self._records_routes
        sample, meta = await self._client.sample(request, self._terms.spare_ids, with_routes)
        self._check_label(meta.weight_version, release)
        if not 0 <= min(sample.ids) <= max(sample.ids) < self._terms.spare_ids.start:
            raise ServerError(f"{self.url} sampled an id that the tokenizer does not have.")
        if len(sample.ids) < request.max_new_tokens and sample.ids[-1] not in request.stop_ids:
            raise ServerError(f"{self.url} ended a reply before its limit, without a stop token.")
        if self._terms.probe.has_trainer:
            self.logprobs.extend(sample.logprobs)
        if routing is None:
            return sample
        if meta.routed_experts is None:
            self._warn_once(
                f"{self.url} does not tell which experts it chose, so the trainer chooses again for its samples. "
                f"Start it with {ROUTES_FLAG}, or set train.replay_routes=False."
            )
            return sample
        tokens = request.routes_from, len(request.prompt) + len(sample.ids) - 1
        return replace(sample, routes=await asyncio.to_thread(self._pack, meta.routed_experts, routing, *tokens))

    async def admit(self, release: Release) -> None:
        """Loads `release` unless the server still holds it. What was loaded, or was out, is probed."""
        self.loading = release
        try:
            if not self._greeted:
                await self._greet()
            if await self._label() != release.label or self._loaded is not release:
                await self._load(release)
                await self._probe(release)
            elif self.problem:
                await self._probe(release)
        except RefusedError as error:
            raise UnfitError(f"{error} {_ADVICE.get(error.status, '')}".strip()) from error
        finally:
            self.loading = None
        self.serves, self.problem = release, None

    async def watch(self, release: Release) -> None:
        """Raises once the server has other weights, or has missed several checks in a row."""
        missed = 0
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            try:
                label = await self._label()
                await self._client.call("/health_generate", seconds=ANSWER_SECONDS)  # /health may prove only HTTP.
            except ServerError:
                if (missed := missed + 1) == _MISSED_CHECKS:
                    raise
            else:
                missed = 0
                self._check_label(label, release)

    def drop(self, problem: ServerError) -> None:
        self.problem, self._greeted = problem, False
        self.recall()

    def recall(self) -> None:
        self.serves = None
        for request in self.requests:
            request.cancel()

    def _pack(self, encoded: str, routing: Routing, first: int, end: int) -> str:
        """A long prompt's routes take megabytes, so this is work for a thread."""
        try:
            routes = read_routes(encoded, routing, first, end)
        except ValueError as error:
            advice = "To do without them, set train.replay_routes=False."
            raise ServerError(f"{self.url} sent faulty routes: {error}. {advice}") from error
        if (routes == UNROUTED).any():
            self._warn_once(f"{self.url} recorded no experts for some tokens. The trainer chooses again for those.")
        return pack_routes(routes)

    async def _greet(self) -> None:
        await self._label()
        await self._client.call("/continue_generation", {}, ANSWER_SECONDS)  # A killed trainer may have paused it.
        await self._client.call("/health", seconds=ANSWER_SECONDS)
        info = await self._info("/server_info")
        room, self.in_float32 = info.get("max_req_input_len"), info.get("dtype", "float32") in ("float32", "float")
        if isinstance(room, int) and room < (needed := self._terms.max_tokens):
            raise UnfitError(
                f"{self.url} takes {room} tokens, and a sequence may have {needed}. Start it with --context-length="
                f"{context_length_for(needed)} and a KV cache of at least that, or lower rollout.max_response_tokens."
            )
        self._greeted, self._records_routes = True, bool(info.get("enable_return_routed_experts"))

    async def _load(self, release: Release) -> None:
        call, seconds, self._loaded = self._client.call, self._terms.seconds, None
        update = {"model_path": str(release.folder), "weight_version": release.label, "flush_cache": False}
        await call("/pause_generation", {"mode": "abort"}, seconds)
        try:
            await call("/update_weights_from_disk", update, seconds)
        except RefusedError as error:
            advice = "It must run the same model, and see sglang.exports at the same path."
            raise UnfitError(f"{error} {advice}") from error
        for tries in itertools.count(1):
            try:
                await call("/flush_cache", {}, seconds)
                break
            except RefusedError:  # Its last aborted batch may not have ended yet.
                if tries == _FLUSH_TRIES:
                    raise
                await asyncio.sleep(0.02 * tries)
        await call("/continue_generation", {}, seconds)
        self._loaded = release

    async def _probe(self, release: Release) -> None:
        probe = self._terms.probe
        body = {
            "rid": uuid.uuid4().hex,
            "input_ids": probe.tokens,
            "sampling_params": {"max_new_tokens": 1, "temperature": 1.0},
            "return_logprob": True,
            "logprob_start_len": 0,
        }
        answer = await self._client.call("/generate", body, self._terms.seconds)
        with contextlib.suppress(LookupError, TypeError, ValueError):
            self._check_label(answer["meta_info"]["weight_version"], release)
            found = [float(row[0]) for row in answer["meta_info"]["input_token_logprobs"][1:]]
            if release.trainer_logprobs is not None and (fault := probe.fault(found, release.trainer_logprobs)):
                raise UnfitError(f"{self.url} failed the probe: {fault}. Check its model and its --dtype.")
            return
        raise ServerError(f"{self.url} did not score the probe: {str(answer)[:300]}")

    async def _label(self) -> str | None:
        return (await self._info("/model_info")).get("weight_version")

    async def _info(self, path: str) -> dict[str, Any]:
        if not isinstance(info := await self._client.call(path, seconds=ANSWER_SECONDS), dict):
            raise UnfitError(f"{self.url} is no SGLang server: {path} gave no JSON object.")
        return info

    def _check_label(self, label: str | None, release: Release) -> None:
        if label != release.label:
            raise ServerError(f"{self.url} has weights {label}, not {release.label}. It restarted, or is shared.")
