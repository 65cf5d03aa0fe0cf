"""The embedded engine. A thread of its own steps the model, while episodes await their samples."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

import jax
import jax.numpy as jnp
import numpy as np

from hs_jax.core.errors import EngineError, UserError
from hs_jax.core.protocols import Sample, SampleRequest
from hs_jax.core.settings import EngineSettings, MeshSettings
from hs_jax.core.trajectory.routes import pack_routes
from hs_jax.learning.model.architecture import Architecture
from hs_jax.learning.model.decoder import Decoder
from hs_jax.learning.model.sharding import make_mesh
from hs_jax.learning.sampler.batcher import Batcher
from hs_jax.learning.sampler.job import Job, Patches
from hs_jax.learning.sampler.kernels import checked_kernels, configured_kernels
from hs_jax.learning.sampler.runner import Runner
from hs_jax.learning.vision.encoder import Encoder
from hs_jax.learning.vision.places import patches_of, token_keys


def check_engine_devices(tensor: int, architecture: Architecture, on_this_host: int) -> None:
    if tensor > on_this_host or architecture.kv_heads % tensor:
        raise UserError(
            f"The engine cannot run on {tensor} devices. Set engine.tensor to a number that divides the model's "
            f"{architecture.kv_heads} KV heads, and is at most a host's {on_this_host} devices."
        )


class JaxEngine:
    """Samples on the first `tensor` devices of this process. Only its thread touches the batcher and runner."""

    def __init__(
        self,
        architecture: Architecture,
        settings: EngineSettings,
        *,
        dtype: jnp.dtype,
        valid_ids: int,
        max_tokens: int,
        tensor: int = 1,
        compile_ahead: bool = False,
        fused: bool = True,
        routes: bool = False,
        encoder: Encoder | None = None,
    ) -> None:
        """With `compile_ahead` the first `publish` compiles every step shape. Else each waits for its first use.

        With `routes`, a sample says which experts each token had.
        `warnings` names each fused kernel that failed its check, and gave way to the portable one.
        """
        check_engine_devices(tensor, architecture, jax.local_device_count())
        mesh = make_mesh(MeshSettings(tensor=tensor), architecture, jax.local_devices()[:tensor])
        self.computed_tokens = 0
        self._settings, self._compile_ahead = settings, compile_ahead
        self._valid_ids, self._max_tokens = valid_ids, max_tokens
        self._encoder = encoder
        kernels = configured_kernels(jax.default_backend(), dtype, settings.deterministic, fused)
        kernels, self.warnings = checked_kernels(kernels, architecture, dtype)
        self._runner = Runner(architecture, mesh, settings, dtype, valid_ids, max_tokens, kernels, routes)
        self._batcher = self._empty_batcher()
        self._version: int | None = None
        self._closed, self._sending = False, threading.Lock()
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    async def generate(self, request: SampleRequest) -> Sample:
        self._check(request)
        job = Job(request, Future(), list(request.prompt))
        if request.images:
            await asyncio.to_thread(self._look, job)
        self._send(lambda: self._batcher.waiting.append(job))
        return await asyncio.wrap_future(job.result)

    def publish(self, weights: Decoder, version: int) -> None:
        """Requests in flight start again, so that every sample comes from one version."""
        done: Future[None] = Future()

        def swap() -> None:
            jobs = self._reset()
            try:
                self._runner.load(weights)
                if self._compile_ahead and self._version is None:
                    self._runner.compile()
            except Exception as error:
                self._version = None
                self._fail(jobs, error)
                done.set_exception(error)
                return
            self._version = version
            self._batcher.waiting.extend(job.afresh() for job in jobs)
            done.set_result(None)

        self._send(swap)
        done.result()

    def fill(self) -> dict[str, float]:
        """The part of the steps so far that was not padding: of those that read prompts, and of the others."""
        return self._runner.fill()

    def close(self) -> None:
        with self._sending:
            self._closed = True
            self._inbox.put(None)
        self._thread.join()

    def _look(self, job: Job) -> None:
        if not self._encoder:
            raise EngineError("The model has no vision tower.")
        images = job.request.images
        job.tokens = token_keys(job.tokens, images).tolist()
        job.patches = [Patches(patches_of(job.tokens, span), self._encoder(span.image)) for span in images]
        if any(len(places) != len(embeddings) for places, embeddings in job.patches):
            raise EngineError("An image has another number of placeholders than the vision tower gives embeddings.")

    def _send(self, command: Callable[[], None]) -> None:
        with self._sending:  # Or it could land behind the order to stop, and never be answered.
            if self._closed:
                raise EngineError("The engine is closed.")
            self._inbox.put(command)

    def _check(self, request: SampleRequest) -> None:
        if self._version is None:
            raise EngineError("The engine has no weights yet.")
        if not request.prompt or min(request.prompt) < 0 or max(request.prompt) >= self._valid_ids:
            raise EngineError(f"A prompt must be one or more ids below {self._valid_ids}.")
        if not 0 < request.max_new_tokens <= self._max_tokens - len(request.prompt):
            raise EngineError(f"A prompt and at least one new token must fit in {self._max_tokens} tokens.")
        if not request.temperature > 0:
            raise EngineError("The temperature must be above 0.")

    def _serve(self) -> None:
        while True:
            while not self._inbox.empty() or not (self._batcher.running or self._batcher.waiting):
                if (command := self._inbox.get()) is None:
                    self._fail(self._reset(), EngineError("The engine is closed."))
                    return
                command()
            try:
                self._step()
            except Exception as error:
                self._fail(self._reset(), error)

    def _step(self) -> None:
        if not (spans := self._batcher.plan()):
            return
        drawing = [span.job for span in spans if span.draws]
        self.computed_tokens += sum(span.length for span in spans)
        tokens, logprobs = self._runner.run(spans)
        self._batcher.after_step(spans)
        for job, token, logprob in zip(drawing, tokens, logprobs, strict=True):
            job.tokens.append(token)
            job.logprobs.append(logprob)
            if job.finished:
                self._batcher.retire(job)
                sampled = tuple(job.tokens[len(job.request.prompt) :])
                routes = pack_routes(np.concatenate(job.routes)) if job.routes else ""
                with contextlib.suppress(InvalidStateError):  # Cancelled during this step.
                    job.result.set_result(Sample(sampled, tuple(job.logprobs), self._version or 0, routes))

    def _reset(self) -> list[Job]:
        """Forgets every cached prefix, and returns the unfinished jobs."""
        jobs = [*self._batcher.running, *self._batcher.waiting]
        self._batcher = self._empty_batcher()
        return jobs

    def _empty_batcher(self) -> Batcher:
        pages, slots = self._runner.room
        return Batcher(pages, self._settings.max_batch, self._runner.shapes, slots)

    def _fail(self, jobs: list[Job], error: Exception) -> None:
        for job in jobs:
            with contextlib.suppress(InvalidStateError):
                job.result.set_exception(EngineError(f"{type(error).__name__}: {error}"))
