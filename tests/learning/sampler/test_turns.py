"""Each family's samples against the trainer, over several turns and with prefixes reused."""

import asyncio

import numpy as np
import pytest

from hs_jax.core.errors import UserError
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.sampler.pages import PAGE_TOKENS
from hs_jax.learning.sampler.room import slot_bytes, token_bytes
from tests.support.models import FAMILIES, torch_logprobs
from tests.support.sampling import FLOAT32, converse, measured, prompt_of, request, running

TURNS, ci = [(9, 40), (6, 1), (33, 0)], pytest.mark.ci
PROMPT = prompt_of(4 * PAGE_TOKENS + 5)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return FAMILIES["qwen3_5_moe"](tmp_path_factory.mktemp("hybrid"))


async def group(engine, size=4, turns=TURNS):
    return await asyncio.gather(*(converse(engine, PROMPT, seed, turns) for seed in range(size)))


def assert_the_trainer_agrees(folder, episodes):
    metrics = measured(folder, episodes, replays=True)
    print(f"largest gap of a log-probability: {metrics['logprob_gap_max']:.1e}")
    assert metrics["logprob_gap_max"] < 1e-3
    assert metrics.get("route_mismatch") == (pytest.approx(0, abs=2e-3) if read_architecture(folder).experts else None)


@pytest.mark.parametrize(
    ("kind", "tensor"),
    [
        ("qwen3_5", 1),
        *(pytest.param(*case, marks=ci) for case in [("qwen3_5_moe", 2), ("qwen2", 2), ("smollm3", 1)]),
        *(pytest.param(kind, 1, marks=pytest.mark.full) for kind in ("llama", "mistral", "qwen3", "qwen3_moe")),
    ],
)
async def test_a_group_computes_each_token_once_and_the_trainer_agrees(tmp_path, kind, tensor):
    with running(folder := FAMILIES[kind](tmp_path), tensor=tensor, routes=True) as engine:
        episodes = await group(engine)
    assert engine.computed_tokens == 4 * PAGE_TOKENS + 4 * (5 + sum(map(sum, TURNS)) - 1)
    assert_the_trainer_agrees(folder, episodes)


@ci
async def test_single_tokens_side_by_side_as_on_an_accelerator(hybrid):
    with running(hybrid, routes=True) as engine:
        engine._runner._program = engine._runner._program._replace(in_turn=False, layers_per_launch=6)
        episodes = await asyncio.gather(group(engine, 3), converse(engine, [1, 2, 3], 7, [(4, 2), (4, 0)]))
    assert_the_trainer_agrees(hybrid, [*episodes[0], episodes[1]])


@ci
async def test_a_prompt_that_leaves_the_cached_pages_leaves_a_snapshot_there(hybrid):
    computed = []
    with running(hybrid) as engine:
        for seed in (1, 2, 3):
            prompt = PROMPT + prompt_of(3 * PAGE_TOKENS, seed)
            sample = await engine.generate(request(prompt, 1))
            computed.append(engine.computed_tokens - sum(computed))
    assert computed == [len(prompt), len(prompt), len(prompt) - 4 * PAGE_TOKENS]
    np.testing.assert_allclose(sample.logprobs, torch_logprobs(hybrid, prompt, sample.ids), atol=1e-4)


@ci
async def test_a_small_cache_evicts_states_and_pages_and_the_trainer_still_agrees(hybrid):
    a, turns = read_architecture(hybrid), [(100, 40), (80, 0)]
    least = (17 * PAGE_TOKENS * token_bytes(a, FLOAT32) + 3 * slot_bytes(a)) / 2**30
    with running(hybrid, cache_gb=least + 3 * slot_bytes(a) / 2**30, routes=True) as engine:
        episodes = await group(engine, 4, turns)
    assert engine.computed_tokens > 4 * PAGE_TOKENS + 4 * (5 + sum(map(sum, turns)))
    assert_the_trainer_agrees(hybrid, episodes)
    with pytest.raises(UserError, match=r"engine\.cache_gb"), running(hybrid, cache_gb=0.99 * least):
        pass


@ci
async def test_a_deterministic_engine_gives_the_same_bits_in_any_company(hybrid):
    with running(hybrid, deterministic=True, routes=True) as first:
        together = await group(first, 3)
    with running(hybrid, deterministic=True, routes=True) as second:
        assert together == [await converse(second, PROMPT, seed, TURNS) for seed in (2, 1, 0)][::-1]
    assert_the_trainer_agrees(hybrid, together)
