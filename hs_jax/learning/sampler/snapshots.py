"""Bookkeeping for the state of recurrent layers: a slot for each running request, and snapshots in the others.

Cached pages are of use only as far as a snapshot reaches. There is one where a request ended, for the next turn; one
at the last page of an opening prompt, for the rest of its group; and one where a prompt leaves the cached pages. To
take a snapshot is to name the request's slot and go on in another, so nothing is copied.
"""

from collections.abc import Container

from hs_jax.learning.sampler.job import Job
from hs_jax.learning.sampler.pages import BLANK_PAGE, PAGE_TOKENS, PagePool, Prefix, name_at

FEWEST_SLOTS = 3  # The blank one, a snapshot, and a request that goes on from it.


class Snapshots:
    def __init__(self, slots: int) -> None:
        self._pool = PagePool(slots)  # A slot is held, named and reused as a page is.

    def usable(self, job: Job, cached: Prefix) -> Prefix:
        """The part of `cached` that ends at a snapshot."""
        for end in (cached.tokens, *range((cached.tokens - 1) // PAGE_TOKENS * PAGE_TOKENS, 0, -PAGE_TOKENS)):
            if end and self._pool.named(name_at(job.page_names, job.tokens, end)):
                return Prefix(cached.pages[: -(-end // PAGE_TOKENS)], end)
        return Prefix()

    def admit(self, job: Job, start: int, cached: int) -> bool:
        """False, with nothing changed, if there is no room. Like a partly filled page, its snapshot is taken over."""
        snapshot = [self._pool.named(name_at(job.page_names, job.tokens, start))] if start else []
        if not (slots := self._pool.acquire(Prefix(snapshot, start), len(snapshot) + (start % PAGE_TOKENS == 0))):
            return False
        job.source, job.slot = slots[0] if start else BLANK_PAGE, slots[-1]
        # A later turn is known by the partly filled page that it continues. Even if its snapshot is gone, it takes
        # none on the way, since those would evict the snapshots of other episodes.
        pages = set() if cached % PAGE_TOKENS else {cached // PAGE_TOKENS, 0 if job.logprobs else _last_page(job)}
        job.stops = {page * PAGE_TOKENS: job.page_names[page - 1] for page in pages if page * PAGE_TOKENS > start}
        return True

    def after_step(self, job: Job) -> None:
        """Only now can a snapshot be read by others, and its source be given to them."""
        self._release_source(job)
        job.source = job.slot
        if (name := job.stops.pop(job.computed, None)) and (fresh := self._pool.acquire(Prefix(), 1)):
            self._pool.name(job.slot, name)
            (job.slot,) = fresh

    def retire(self, job: Job) -> None:
        if job.source == job.slot:
            self._pool.name(job.slot, name_at(job.page_names, job.tokens, job.computed))
        self._release_source(job)
        self._pool.release([job.slot])

    def _release_source(self, job: Job) -> None:
        if job.source not in (BLANK_PAGE, job.slot):
            self._pool.release([job.source])


def should_wait(job: Job, start: int, coming: Container[bytes]) -> bool:
    """Whether one of the snapshots that are `coming` will save the job some of its prompt."""
    return any(name in coming for name in job.page_names[start // PAGE_TOKENS : _last_page(job)])


def _last_page(job: Job) -> int:
    """The number of full pages before the last token, whose logits are needed."""
    return (len(job.tokens) - 1) // PAGE_TOKENS
