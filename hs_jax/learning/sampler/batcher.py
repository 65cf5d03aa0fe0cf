"""Continuous batching: decides, step by step, which tokens of which requests the model runs next.

Every request that is sampling gets its token in every step, and prompts fill the rest of the step, in order. When
pages run out, new requests wait, and a growing one takes the pages of the youngest, which goes back to the head of the
queue and keeps the tokens that it has sampled. With recurrent layers, a request also waits for a snapshot that
another is about to take of its prompt, and lets those behind it pass.
"""

import itertools
import math
from array import array
from collections import deque
from collections.abc import Iterator, Sequence

from hs_jax.learning.sampler.job import Job, Span
from hs_jax.learning.sampler.pages import PAGE_TOKENS, PagePool, Prefix, extend_names, partial_name
from hs_jax.learning.sampler.shapes import RUN_TOKENS, Shape, runs_in
from hs_jax.learning.sampler.snapshots import Snapshots, should_wait

_FULL_ENOUGH = 0.9
_LEAST_PROGRESS = 16  # Tokens of prompts in a step, however many requests are sampling.


class Batcher:
    def __init__(self, pages: int, max_batch: int, shapes: Sequence[Shape], slots: int = 0) -> None:
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._pool = PagePool(pages)
        self._snapshots = Snapshots(slots) if slots else None
        self._max_batch = max_batch
        self._shapes = shapes

    def plan(self) -> list[Span]:
        for cancelled in [job for job in self.running if job.result.cancelled()]:
            self.retire(cancelled)
        self._grow_running()
        # Sorted, since neighbours read shared pages together.
        sampling = sorted((job for job in self.running if job.pending == 1), key=lambda job: job.pages)
        prompts = deque(job for job in self.running if job.pending > 1)
        shape = self._shape_to_fill(len(sampling), sum(job.runnable for job in prompts) + self._waiting_tokens())
        spans = [self._advance(job, 1) for job in sampling]
        room, runs = shape.tokens - len(spans), shape.runs or shape.tokens
        while room and runs and (job := prompts.popleft() if prompts else self._admit()):
            length = min(job.runnable, room, runs * RUN_TOKENS)
            spans.append(self._advance(job, length))
            room, runs = room - length, runs - runs_in(length)
        return spans

    def after_step(self, spans: Sequence[Span]) -> None:
        if self._snapshots:
            for span in spans:
                self._snapshots.after_step(span.job)

    def retire(self, job: Job) -> None:
        self.running.remove(job)
        if self._snapshots:
            self._snapshots.retire(job)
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
        for job, prefix, _ in self._ready(self._max_batch - len(self.running)):
            tokens += len(job.tokens) - prefix.tokens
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
        if len(self.running) == self._max_batch or not (found := next(self._ready(self._max_batch), None)):
            return None
        job, prefix, cached = found
        total = math.ceil(len(job.tokens) / PAGE_TOKENS)
        if not self._pool.has_room(prefix, total):
            return None
        if self._snapshots and not self._snapshots.admit(job, prefix.tokens, cached):
            return None
        job.pages, job.computed = array("i", self._pool.acquire(prefix, total) or ()), prefix.tokens
        self.waiting.remove(job)
        self.running.append(job)
        return job

    def _ready(self, most: int) -> Iterator[tuple[Job, Prefix, int]]:
        """Of the first `most` waiting jobs, those that could start: with the prefix to reuse, and the tokens cached."""
        coming = {name for job in self.running for name in job.stops.values()}
        for job in itertools.islice(self.waiting, most):
            extend_names(job.page_names, job.tokens)
            cached = self._pool.find(job.page_names, job.tokens)
            prefix = self._snapshots.usable(job, cached) if self._snapshots else cached
            if not (coming and should_wait(job, prefix.tokens, coming)):
                yield job, prefix, cached.tokens
