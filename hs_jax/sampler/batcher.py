"""Continuous batching: decides, step by step, which tokens of which requests the model runs next.

Requests are served in order. When pages run out, new requests wait, and a growing one takes the pages of
the youngest, which goes back to the head of the queue and keeps the tokens that it has sampled.
"""

import math
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from hs_jax.protocols import Sample, SampleRequest
from hs_jax.sampler.pages import PAGE_TOKENS, PagePool, extend_names

PREFILL_ROWS = 16  # Each of one page's tokens.


@dataclass(eq=False)
class Job:
    request: SampleRequest
    result: Future[Sample]
    tokens: list[int]  # The prompt, then what has been sampled.
    logprobs: list[float] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    page_names: list[bytes] = field(default_factory=list)
    computed: int = 0  # Tokens whose keys and values are in `pages`, or will be after the planned step.

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def finished(self) -> bool:
        return self.tokens[-1] in self.request.stop_ids or len(self.logprobs) == self.request.max_new_tokens


class Span(NamedTuple):
    """One row of a step. A long prompt takes several."""

    job: Job
    start: int
    end: int


class Batcher:
    def __init__(self, pages: int, max_batch: int, one_shape: bool) -> None:
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._pool = PagePool(pages)
        self._max_batch = max_batch
        self._one_shape = one_shape

    def plan(self) -> list[Span]:
        for job in [job for job in self.running if job.result.cancelled()]:
            self.retire(job)
        self._grow_running()
        if self._one_shape:
            return self._spans(self._max_batch, width=1, jobs=self.running, admit=True)
        # Prompts first: until they are done, their requests would be missing from every decode step.
        prompts = [job for job in self.running if job.pending > 1]
        if spans := self._spans(PREFILL_ROWS, PAGE_TOKENS, prompts, admit=True):
            return spans
        by_prefix = sorted(self.running, key=lambda job: job.pages)  # Neighbours read shared pages together.
        return self._spans(self._max_batch, width=1, jobs=by_prefix, admit=False)

    def retire(self, job: Job) -> None:
        self.running.remove(job)
        self._pool.release(job.pages)

    def _grow_running(self) -> None:
        for job in list(self.running):
            while job in self.running and len(job.pages) * PAGE_TOKENS < len(job.tokens):
                if granted := self._pool.acquire((), 1):
                    job.pages += granted[0]
                else:
                    self.waiting.appendleft(self.running[-1])
                    self.retire(self.running[-1])

    def _spans(self, rows: int, width: int, jobs: list[Job], admit: bool) -> list[Span]:
        spans: list[Span] = []
        queue = deque(jobs)
        while len(spans) < rows and (job := queue.popleft() if queue else self._admit() if admit else None):
            extend_names(job.page_names, job.tokens)
            while job.pending and len(spans) < rows:
                spans.append(Span(job, job.computed, job.computed + min(width, job.pending)))
                job.computed = spans[-1].end
                # Named before the step has run: each layer writes all rows before any reads, so the next
                # request of a group can use the page in this very step.
                if (full := job.computed // PAGE_TOKENS) > spans[-1].start // PAGE_TOKENS:
                    self._pool.name(job.pages[full - 1], job.page_names[full - 1])
        return spans

    def _admit(self) -> Job | None:
        while self.waiting and self.waiting[0].result.cancelled():
            self.waiting.popleft()
        if not self.waiting or len(self.running) == self._max_batch:
            return None
        job = self.waiting[0]
        extend_names(job.page_names, job.tokens)
        # The last token is always run, since its logits are needed.
        reusable = job.page_names[: (len(job.tokens) - 1) // PAGE_TOKENS]
        if not (granted := self._pool.acquire(reusable, math.ceil(len(job.tokens) / PAGE_TOKENS))):
            return None
        job.pages, job.computed = granted[0], granted[1] * PAGE_TOKENS
        self.running.append(self.waiting.popleft())
        return job
