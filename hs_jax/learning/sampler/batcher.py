"""Continuous batching: decides, step by step, which tokens of which requests the model runs next.

Every request that is sampling gets its token in every step, and prompts fill the rest of the step, in order. When
pages run out, new requests wait, and a growing one takes the pages of the youngest, which goes back to the head of the
queue and keeps the tokens that it has sampled.
"""

import itertools
import math
from array import array
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from hs_jax.core.protocols import Sample, SampleRequest
from hs_jax.learning.sampler.pages import PAGE_TOKENS, PagePool, Prefix, extend_names, partial_name
from hs_jax.learning.sampler.shapes import RUN_TOKENS, Shape, runs_in

_FULL_ENOUGH = 0.9
_LEAST_PROGRESS = 16  # Tokens of prompts in a step, however many requests are sampling.


@dataclass(eq=False)
class Job:
    request: SampleRequest
    result: Future[Sample]
    tokens: list[int]  # The prompt, then what has been sampled.
    logprobs: list[float] = field(default_factory=list)
    pages: "array[int]" = field(default_factory=lambda: array("i"))  # NumPy is slow to read a list.
    page_names: list[bytes] = field(default_factory=list)
    computed: int = 0  # Tokens whose keys and values are in `pages`, or will be after the planned step.

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def finished(self) -> bool:
        return self.tokens[-1] in self.request.stop_ids or len(self.logprobs) == self.request.max_new_tokens


class Span(NamedTuple):
    """The tokens of one request in a step."""

    job: Job
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def draws(self) -> bool:
        return self.end == len(self.job.tokens)


class Batcher:
    def __init__(self, pages: int, max_batch: int, shapes: Sequence[Shape]) -> None:
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._pool = PagePool(pages)
        self._max_batch = max_batch
        self._shapes = shapes

    def plan(self) -> list[Span]:
        for cancelled in [job for job in self.running if job.result.cancelled()]:
            self.retire(cancelled)
        self._grow_running()
        # Sorted, since neighbours read shared pages together.
        sampling = sorted((job for job in self.running if job.pending == 1), key=lambda job: job.pages)
        prompts = deque(job for job in self.running if job.pending > 1)
        shape = self._shape_to_fill(len(sampling), sum(job.pending for job in prompts) + self._waiting_tokens())
        spans = [self._advance(job, 1) for job in sampling]
        room, runs = shape.tokens - len(spans), shape.runs or shape.tokens
        while room and runs and (job := prompts.popleft() if prompts else self._admit()):
            length = min(job.pending, room, runs * RUN_TOKENS)
            spans.append(self._advance(job, length))
            room, runs = room - length, runs - runs_in(length)
        return spans

    def retire(self, job: Job) -> None:
        self.running.remove(job)
        if job.computed % PAGE_TOKENS:
            name = partial_name(job.page_names, job.tokens, job.computed)
            self._pool.name(job.pages[job.computed // PAGE_TOKENS], name)
        self._pool.release(job.pages)

    def _grow_running(self) -> None:
        for job in list(self.running):
            while job in self.running and len(job.pages) * PAGE_TOKENS < len(job.tokens):
                if granted := self._pool.acquire(Prefix(), 1):
                    job.pages.extend(granted)
                else:
                    self.waiting.appendleft(self.running[-1])
                    self.retire(self.running[-1])

    def _waiting_tokens(self) -> int:
        """At most so many are to be read of the requests that have a place in the batch."""
        tokens = 0
        for job in itertools.islice(self.waiting, self._max_batch - len(self.running)):
            tokens += len(job.tokens) - self._cached(job).tokens
            if tokens >= self._shapes[-1].tokens:
                break
        return tokens

    def _shape_to_fill(self, sampling: int, unread: int) -> Shape:
        """Rather a full step than a larger one: the tokens that are left over ride along with the next."""
        total, least = sampling + unread, sampling + min(unread, _LEAST_PROGRESS)
        fit = [shape for shape in self._shapes if shape.tokens >= (least if shape.runs else total)] or self._shapes
        return max((shape for shape in fit if _FULL_ENOUGH * shape.tokens <= total), default=fit[0])

    def _advance(self, job: Job, length: int) -> Span:
        span = Span(job, job.computed, job.computed + length)
        job.computed = span.end
        extend_names(job.page_names, job.tokens)
        # Named before the step has run: each layer writes all tokens before any reads, so the next
        # request of a group can use the page in this very step.
        for full in range(span.start // PAGE_TOKENS, span.end // PAGE_TOKENS):
            self._pool.name(job.pages[full], job.page_names[full])
        return span

    def _admit(self) -> Job | None:
        while self.waiting and self.waiting[0].result.cancelled():
            self.waiting.popleft()
        if not self.waiting or len(self.running) == self._max_batch:
            return None
        job = self.waiting[0]
        prefix = self._cached(job)
        if not (granted := self._pool.acquire(prefix, math.ceil(len(job.tokens) / PAGE_TOKENS))):
            return None
        job.pages, job.computed = array("i", granted), prefix.tokens
        self.running.append(self.waiting.popleft())
        return job

    def _cached(self, job: Job) -> Prefix:
        extend_names(job.page_names, job.tokens)
        return self._pool.find(job.page_names, job.tokens)
