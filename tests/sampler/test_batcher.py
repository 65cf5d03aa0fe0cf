from concurrent.futures import Future

from hypothesis import given
from hypothesis import strategies as st

from hs_jax.protocols import SampleRequest
from hs_jax.sampler.batcher import Batcher, Job
from hs_jax.sampler.pages import PAGE_TOKENS
from hs_jax.sampler.shapes import step_shapes
from hs_jax.settings import EngineSettings

PROMPTS = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 40)), min_size=1, max_size=3).map(
    lambda runs: tuple(token for token, count in runs for _ in range(count))
)


@given(
    st.lists(st.tuples(PROMPTS, st.integers(1, 70)), max_size=8), st.integers(7, 14), st.integers(1, 5), st.booleans()
)
def test_every_request_finishes_and_only_ever_reads_its_own_prefix(requests, pages, max_batch, one_shape):
    """The cache is simulated: a slot holds the whole prefix that it was computed from."""
    shapes = step_shapes(EngineSettings(max_batch=max_batch, deterministic=one_shape), "cpu")
    batcher, slots = Batcher(pages, max_batch, shapes), {}
    jobs = [Job(SampleRequest(prompt, new, frozenset(), 1.0, 0), Future(), list(prompt)) for prompt, new in requests]
    batcher.waiting.extend(jobs)

    def slot(job, position):
        return job.pages[position // PAGE_TOKENS], position % PAGE_TOKENS

    while spans := batcher.plan():
        for job, start, end in spans:
            slots |= {slot(job, position): job.tokens[: position + 1] for position in range(start, end)}
        for job, _, end in spans:
            assert all(slots[slot(job, position)] == job.tokens[: position + 1] for position in range(0, end, 7))
            if end == len(job.tokens):
                job.tokens.append(0)
                job.logprobs.append(0.0)
                if job.finished:
                    batcher.retire(job)
    assert [len(job.logprobs) for job in jobs] == [new for _, new in requests]
