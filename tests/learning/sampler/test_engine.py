import asyncio
import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hs_jax.core.errors import EngineError, UserError
from hs_jax.core.settings import EngineSettings, LossSettings, OptimizerSettings
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.decoder import Decoder
from hs_jax.learning.model.huggingface import load_decoder
from hs_jax.learning.sampler.gpu_reader import GpuReader
from hs_jax.learning.sampler.kernels import SamplerKernels
from hs_jax.learning.sampler.pages import PAGE_TOKENS
from hs_jax.learning.update.batch import grpo_batch
from hs_jax.learning.update.forward import Policy
from hs_jax.learning.update.objective import policy_objective
from hs_jax.learning.update.programs import make_update
from hs_jax.learning.update.state import initial_state
from hs_jax.learning.update.step import policy_step
from tests.support.episodes import token_call, token_episode
from tests.support.models import VALID_IDS, mesh_for, torch_logits, torch_logprobs, write_model
from tests.support.sampling import BFLOAT16, FLOAT32, prompt_of, request, running
from tests.support.traced_sampler import trace_sampler

PAGE_GB = 2 * 2 * 2 * PAGE_TOKENS * 16 * 4 / 2**30  # Of the tiny model.
TRAINERS_TEMPERATURE = 0.6


async def generate_all(engine, requests):
    return await asyncio.gather(*map(engine.generate, requests))


@pytest.fixture(scope="module")
def trainer(tiny_model):
    mesh = mesh_for(tiny_model)
    policy = Policy(mesh, FLOAT32, "layers", TRAINERS_TEMPERATURE, VALID_IDS)
    objective = functools.partial(policy_objective, settings=LossSettings())
    return make_update(read_architecture(tiny_model), policy, objective, OptimizerSettings(learning_rate=0.05)), mesh


def batches_of(requests, samples):
    calls = [token_call(None, r.prompt, s.ids, logprobs=s.logprobs) for r, s in zip(requests, samples, strict=True)]
    episodes = [token_episode([call], float(index)) for index, call in enumerate(calls)]
    return [grpo_batch(episodes, LossSettings(), [256, 512], 1, False)]


@pytest.mark.parametrize("tensor", [1, pytest.param(2, marks=pytest.mark.ci)])
async def test_logprobs_of_a_mixed_batch_are_those_of_transformers(tiny_model, tensor):
    shapes = [(1, 40, 1.0), (31, 5, 0.5), (32, 3, 1.0), (33, 33, 2.0), (300, 9, 1.0), (64, 1, 0.7)]
    requests = [request(prompt_of(length, length), new, length, heat) for length, new, heat in shapes]
    with running(tiny_model, tensor=tensor) as engine:
        samples = await generate_all(engine, requests)
    for asked, sample in zip(requests, samples, strict=True):
        assert len(sample.ids) == asked.max_new_tokens
        expected = torch_logprobs(tiny_model, asked.prompt, sample.ids, asked.temperature)
        np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4)


@pytest.mark.ci
async def test_the_gpu_kernel_samples_on_two_devices_in_the_interpreter(tiny_model, monkeypatch):
    monkeypatch.setattr("hs_jax.learning.sampler.engine.configured_kernels", lambda *_: SamplerKernels(GpuReader(True)))
    requests = [request(prompt_of(length, length), 3) for length in (60, 64)]
    with running(tiny_model, tensor=2) as engine:
        samples = [await engine.generate(asked) for asked in requests]
    assert not engine.warnings
    for asked, sample in zip(requests, samples, strict=True):
        np.testing.assert_allclose(sample.logprobs, torch_logprobs(tiny_model, asked.prompt, sample.ids), atol=1e-4)


async def test_bfloat16_gives_the_logprobs_of_transformers_to_its_precision(tiny_model):
    with running(tiny_model, max_batch=1, dtype=BFLOAT16) as engine:
        sample = await engine.generate(request(prompt_of(60)))
    np.testing.assert_allclose(sample.logprobs, torch_logprobs(tiny_model, prompt_of(60), sample.ids), atol=0.05)


def test_a_bfloat16_step_on_a_cpu_holds_no_weight_or_cache_in_float32(tiny_model):
    a = dataclasses.replace(read_architecture(tiny_model), width=1024, mlp_width=2048, heads=16, head_width=64)
    programs = trace_sampler(a, EngineSettings(), mesh_for(tiny_model), dtype=BFLOAT16, max_tokens=512)
    fewest = min(int(name.rpartition("_")[2]) for name in programs)
    for name in (f"run_layers_{fewest}", "run_layers_48", f"draw_{fewest}"):
        text = programs[name].lower().compile().as_text()
        sizes = [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\bf32\[([\d,]+)\]", text)]
        assert max(sizes) < a.width**2, name


async def test_tokens_are_drawn_as_often_as_the_model_says(tiny_model):
    expected = np.asarray(jax.nn.softmax(torch_logits(tiny_model, [6])[-1, :VALID_IDS] / 0.2))
    with running(tiny_model) as engine:
        samples = await generate_all(engine, [request([6], 1, seed, 0.2) for seed in range(2000)])
    counts, likeliest = np.bincount([sample.ids[0] for sample in samples], minlength=VALID_IDS), expected.argsort()[-5:]
    assert (np.abs(counts - 2000 * expected)[likeliest] < 4 * np.sqrt(2000 * expected[likeliest])).all()


async def test_a_sample_ends_with_its_stop_token(tiny_model):
    with running(tiny_model) as engine:
        free = await engine.generate(request([1, 2, 3]))
        assert (await engine.generate(request([1, 2, 3], stop=[free.ids[4]]))).ids == free.ids[:5]
        assert (await engine.generate(request([1, 2, free.ids[0]], stop=[free.ids[0]]))).ids


async def test_a_group_and_its_later_turns_compute_a_shared_prefix_once(tiny_model):
    prompt = prompt_of(8 * PAGE_TOKENS + 1)
    with running(tiny_model) as engine:
        samples = await generate_all(engine, [request(prompt, 40, seed) for seed in range(4)])
        assert engine.computed_tokens == 8 * PAGE_TOKENS + 4 * 40
        before, second = engine.computed_tokens, [*prompt, *samples[2].ids, 7, 8]
        sample = await engine.generate(request(second, 1))
        assert engine.computed_tokens - before == 3  # The last that was sampled, and the two new ones.
    np.testing.assert_allclose(sample.logprobs, torch_logprobs(tiny_model, second, sample.ids), atol=1e-4)


async def test_fill_is_the_part_of_the_steps_that_was_not_padding(tiny_model):
    with running(tiny_model) as engine:
        await engine.generate(request(prompt_of(60), 3))
        assert engine.fill() == {"prefill": 60 / 64, "decode": 1}


@pytest.mark.ci
async def test_a_small_cache_queues_and_evicts_without_changing_any_sample(tiny_model):
    requests = [request(prompt_of(100, seed % 3) + prompt_of(20, seed), 150, seed) for seed in range(8)]
    with running(tiny_model) as roomy, running(tiny_model, cache_gb=18.5 * PAGE_GB) as tight:
        for expected, found in zip(
            await generate_all(roomy, requests), await generate_all(tight, requests), strict=True
        ):
            assert found.ids == expected.ids
            np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-4)
        assert tight.computed_tokens > roomy.computed_tokens


def test_a_cache_too_small_for_one_sequence_is_refused(tiny_model):
    with pytest.raises(UserError, match=r"engine\.cache_gb"), running(tiny_model, cache_gb=4 * PAGE_GB):
        pass


async def test_a_deterministic_engine_gives_the_same_bits_in_any_company(tiny_model):
    requests = [request(prompt_of(40) + prompt_of(70 * seed + 1, seed), 8, seed) for seed in range(6)]
    with running(tiny_model, deterministic=True) as first, running(tiny_model, deterministic=True) as second:
        assert await generate_all(first, requests) == [await second.generate(r) for r in reversed(requests)][::-1]


async def test_no_cached_prefix_survives_new_weights(tiny_model, tmp_path):
    other, asked = write_model(tmp_path, seed=1), request(prompt_of(100))
    with running(tiny_model) as engine, running(other) as fresh:
        old = await engine.generate(asked)
        engine.publish(load_decoder(other, mesh_for(other)), 7)
        new = await engine.generate(asked)
        assert new.logprobs == (await fresh.generate(asked)).logprobs != old.logprobs
    assert (old.weight_version, new.weight_version) == (0, 7)


async def test_an_update_reaches_the_sampler_only_when_it_is_published(tiny_model, trainer):
    update, mesh = trainer
    state = initial_state(load_decoder(tiny_model, mesh), update.state)
    requests = [request(prompt_of(50), seed=seed, temperature=TRAINERS_TEMPERATURE) for seed in range(2)]
    with running(tiny_model, state.params) as engine:
        before = await generate_all(engine, requests)
        state, _ = policy_step(update, state, batches_of(requests, before))  # It donates the published buffers.
        assert (await engine.generate(requests[0])).ids == before[0].ids
        engine.publish(state.params, 1)
        state, fresh = policy_step(
            update, jax.tree.map(jnp.copy, state), batches_of(requests, await generate_all(engine, requests))
        )
        _, stale = policy_step(update, state, batches_of(requests, before))
    assert fresh["logprob_gap_tokens"] == 24
    assert fresh["logprob_gap_max"] < 1e-4 < 0.1 < stale["logprob_gap_max"]


async def test_an_id_without_a_token_is_never_sampled_even_with_the_top_logit(tiny_model, trainer):
    update, mesh = trainer
    decoder = load_decoder(tiny_model, mesh)
    weights = decoder.named_weights()
    loud = 100 * weights["embedding"][0]  # With both signs, one of them is on top at every position.
    weights["embedding"] = weights["embedding"].at[VALID_IDS].set(loud).at[VALID_IDS + 1].set(-loud)
    decoder = Decoder(decoder.architecture, weights)
    requests = [request([1, 2], 30, seed, TRAINERS_TEMPERATURE) for seed in range(2)]
    with running(tiny_model, decoder) as engine:
        samples = await generate_all(engine, requests)
    assert max(token for sample in samples for token in sample.ids) < VALID_IDS
    assert (
        policy_step(update, initial_state(decoder, update.state), batches_of(requests, samples))[1]["logprob_gap_max"]
        < 1e-4
    )


@pytest.mark.ci
async def test_nothing_compiles_once_each_shape_is_warm(tiny_model, trainer, caplog):
    update, mesh = trainer
    state, random = initial_state(load_decoder(tiny_model, mesh), update.state), np.random.default_rng(0)

    async def step(engine, state, lengths):
        requests = [
            request(prompt_of(length, random.integers(99)), 4 + 8 * n, n, random.uniform(0.5, 1.5))
            for n, length in enumerate(lengths)
        ]
        state, _ = policy_step(update, state, batches_of(requests, await generate_all(engine, requests)))
        engine.publish(state.params, 1)
        return state

    with running(tiny_model, compile_ahead=True) as engine:
        for lengths in ([40], [400], [5, 5, 5, 5]):
            state = await step(engine, state, lengths)
        jax.config.update("jax_log_compiles", True)  # Not the context manager: it would miss the engine's thread.
        try:
            for _ in range(20):
                state = await step(engine, state, random.integers(1, 450, size=random.integers(1, 6)))
            assert "Compiling" not in caplog.text
            jax.jit(lambda x: x + 1)(1)
            assert "Compiling" in caplog.text, "the check can see a compile"
        finally:
            jax.config.update("jax_log_compiles", False)


async def test_cancelled_requests_give_their_room_back(tiny_model):
    with running(tiny_model, cache_gb=18.5 * PAGE_GB) as engine:
        for seed in range(3):
            tasks = [asyncio.create_task(engine.generate(request(prompt_of(200, seed + n), 300))) for n in range(6)]
            await asyncio.sleep(0.02)
            for task in tasks:
                task.cancel()
        assert len((await engine.generate(request(prompt_of(500), 12))).ids) == 12


@pytest.mark.parametrize("bad", [request([]), request([VALID_IDS]), request([1] * 510), request([1], temperature=0)])
async def test_a_bad_request_is_refused_and_harms_no_other(tiny_model, bad):
    with running(tiny_model) as engine:
        with pytest.raises(EngineError):
            await engine.generate(bad)
        assert (await engine.generate(request([1]))).ids


async def test_broken_weights_are_an_engine_error(tiny_model):
    broken = jax.tree.map(lambda x: x * jnp.nan, load_decoder(tiny_model, mesh_for(tiny_model)))
    with running(tiny_model, broken) as engine, pytest.raises(EngineError, match="not finite"):
        await engine.generate(request([1]))


async def test_a_request_that_meets_the_close_is_refused(tiny_model, monkeypatch):
    with running(tiny_model) as engine:
        monkeypatch.setattr(engine, "_check", lambda request: engine.close())
        with pytest.raises(EngineError, match="closed"):
            await asyncio.wait_for(engine.generate(request([1])), 30)
