from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hs_jax.core.protocols import SampleRequest
from hs_jax.core.settings import EngineSettings
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.sampler.batcher import Batcher
from hs_jax.learning.sampler.job import Job
from hs_jax.learning.sampler.pages import PAGE_TOKENS
from hs_jax.learning.sampler.room import advice_on_slots, room_for
from hs_jax.learning.sampler.shapes import step_shapes

FLOAT32 = np.dtype("float32")
CONTEXTS = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 20)), min_size=1, max_size=3).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)
EPISODES = st.lists(st.tuples(CONTEXTS, st.integers(1, 35)), min_size=1, max_size=2)


def play(batcher, episodes, reply_token=lambda episode: 0):
    """Yields each step's spans. An episode is a list of turns, each the tokens that it adds and its reply's length."""
    turns, returning = [list(episode) for episode in episodes], [(number, []) for number in range(len(episodes))]
    while True:
        spans = batcher.plan()  # A turn comes too late for the step that follows its last reply.
        for number, history in returning:
            context, new = turns[number].pop(0)
            request = SampleRequest((*history, *context), new, frozenset(), 1.0, seed=number)
            batcher.waiting.append(Job(request, Future(), list(request.prompt)))
        if not (spans or returning):
            break
        yield spans
        batcher.after_step(spans)
        returning = []
        for job in [span.job for span in spans if span.draws]:
            job.tokens.append(reply_token(job.request.seed))
            job.logprobs.append(0.0)
            if job.finished:
                batcher.retire(job)
                returning += [(job.request.seed, job.tokens)] * bool(turns[job.request.seed])
    assert not (any(turns) or batcher.waiting or batcher.running)


@given(st.lists(EPISODES, max_size=8), st.integers(7, 14), st.integers(1, 5), st.booleans())
def test_every_request_finishes_and_only_ever_reads_its_own_prefix(episodes, pages, max_batch, one_shape):
    """The cache is simulated: a slot holds the whole prefix that it was computed from."""
    shapes = step_shapes(EngineSettings(max_batch=max_batch, deterministic=one_shape), "cpu", FLOAT32)
    slots, drawn = {}, 0

    def slot(job, position):
        return job.pages[position // PAGE_TOKENS], position % PAGE_TOKENS

    for spans in play(Batcher(pages, max_batch, shapes), episodes):
        assert any(shape.holds([span.length for span in spans]) for shape in shapes)
        for job, start, end in spans:
            slots |= {slot(job, position): job.tokens[: position + 1] for position in range(start, end)}
        for job, _, end in spans:
            assert all(slots[slot(job, position)] == job.tokens[: position + 1] for position in range(end))
        drawn += sum(span.draws for span in spans)
    assert drawn == sum(new for episode in episodes for _, new in episode)


@given(
    st.lists(EPISODES, max_size=8),
    st.integers(9, 16),
    st.integers(3, 9),
    st.integers(1, 5),
    st.sampled_from([0, 40, 64]),
)
def test_every_request_goes_on_from_the_state_of_exactly_its_own_prefix(episodes, pages, slots, max_batch, opening):
    """A simulated slot holds the tokens that it has seen. A step may read and write slots in any order."""
    shapes, states, drawn = step_shapes(EngineSettings(max_batch=max_batch), "cpu", FLOAT32, recurrent=True), {0: []}, 0
    episodes = [[([5] * opening + first, new), *rest] for (first, new), *rest in episodes]
    for spans in play(Batcher(pages, max_batch, shapes, slots), episodes):
        assert any(shape.holds([span.length for span in spans]) for shape in shapes)
        for job, start, end in spans:
            assert states[job.source] == job.tokens[:start] and 0 < job.slot < slots
            assert all(job.slot not in (other.source, other.slot) for other, *_ in spans if other is not job)
            states[job.slot] = job.tokens[:end]
        drawn += sum(span.draws for span in spans)
    assert drawn == sum(new for episode in episodes for _, new in episode)


def test_a_turn_whose_snapshot_was_evicted_takes_none_of_its_prompt():
    batcher = Batcher(40, 4, step_shapes(EngineSettings(), "cpu", FLOAT32, recurrent=True), slots=3)
    first, other = ([token] * (2 * PAGE_TOKENS + 8) for token in (1, 2))
    for prompt in (first, other):
        list(play(batcher, [[(prompt, 1)]]))
    _, (span,), *_ = play(batcher, [[(first + [3] * 3 * PAGE_TOKENS, 1)]])
    assert span.start == 0 and span.end > 2 * PAGE_TOKENS  # It does not stop where the cached pages end.


def test_the_advice_on_too_few_slots_names_a_cache_that_is_enough():
    a, dtype = (
        read_architecture(Path(__file__).parents[3] / "hs_jax/jobs/capacity/shapes/Qwen/Qwen3.5-2B"),
        np.dtype("float16"),
    )

    def advice(settings, episodes=64):
        return advice_on_slots(a, settings, room_for(a, settings, dtype, 40_960), episodes)

    assert "holds 42 recurrent states" in advice(EngineSettings()) and "Raise it to 4," in advice(EngineSettings())
    assert (
        advice(EngineSettings(cache_gb=4)) == advice(EngineSettings(), 32) == advice(EngineSettings(max_batch=2)) == ""
    )


def test_only_one_request_takes_over_a_partly_filled_page():
    batcher, prompt = Batcher(9, 4, step_shapes(EngineSettings(), "cpu", FLOAT32)), [1] * (PAGE_TOKENS + 8)
    list(play(batcher, [[(prompt, 1)]]))
    _, (first, second), *_ = play(batcher, [[([*prompt, token], 1)] for token in (2, 3)])
    assert (first.start, second.start) == (PAGE_TOKENS + 8, PAGE_TOKENS)
    assert first.job.pages[1] != second.job.pages[1]


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_the_steps_that_read_the_benchmarks_prompts_are_nine_tenths_full(platform, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    from peers.duel import Setup
    from peers.rollout import make_scripts

    episodes = make_scripts(Setup(Path(), Path(), platform, "float32"), 0)
    shapes = step_shapes(EngineSettings(max_batch=len(episodes)), platform, FLOAT32)
    steps = play(Batcher(1024, len(episodes), shapes), episodes, reply_token=lambda episode: episode)
    reading = [[span.length for span in spans] for spans in steps if any(span.length > 1 for span in spans)]
    room = sum(next(shape.tokens for shape in shapes if shape.holds(lengths)) for lengths in reading)
    assert sum(map(sum, reading)) >= 0.9 * room
    assert len(shapes) <= 10
