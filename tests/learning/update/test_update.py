import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from hs_jax.core.settings import LossSettings, OptimizerSettings
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.huggingface import load_decoder
from hs_jax.learning.update.batch import grpo_batch
from hs_jax.learning.update.forward import Policy, chunked_scores
from hs_jax.learning.update.losses import clipped_policy_loss
from hs_jax.learning.update.objective import policy_objective
from hs_jax.learning.update.programs import learning_rate, make_update
from hs_jax.learning.update.rows import Rows, blank_targets
from hs_jax.learning.update.state import abstract_state, initial_state
from hs_jax.learning.update.step import batch_gradient, policy_step
from tests.support.episodes import token_call, token_episode
from tests.support.models import VALID_IDS, mesh_for

LOSS = LossSettings()
GRPO = functools.partial(policy_objective, settings=LOSS)


def learner(folder, dtype="float32", **optimizer):
    mesh = mesh_for(folder)
    policy = Policy(mesh, jnp.dtype(dtype), "layers", 1.0, VALID_IDS)
    update = make_update(read_architecture(folder), policy, GRPO, OptimizerSettings(**optimizer))
    return update, initial_state(load_decoder(folder, mesh), update.state), policy


@pytest.fixture(scope="module")
def shared(tiny_model):
    return learner(tiny_model)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def one_call(prompt, sampled, reward):
    return token_episode([token_call(None, prompt, sampled, logprobs=[-7.0] * len(sampled))], reward)


def test_the_gradient_does_not_depend_on_micro_batching(shared):
    update, state, _ = shared
    episodes = [one_call(range(100, 300), [5], 1.0), one_call(range(300, 400), range(99), 0.0)]
    together, apart, padded = (grpo_batch(episodes, LOSS, [size], 1, False) for size in (512, 256, 512))
    empty = jax.tree.map(np.zeros_like, apart.packed.micro_batches[0])
    padded.packed.micro_batches.append(empty._replace(subtree_end=np.arange(1, 257, dtype=np.int32)[None]))
    assert [len(batch.packed.micro_batches) for batch in (together, apart, padded)] == [1, 2, 2]
    expected, *others = (flat(batch_gradient(update, state.params, batch)[0]) for batch in (together, apart, padded))
    assert all(np.linalg.norm(other - expected) < 1e-5 * np.linalg.norm(expected) for other in others)


def test_a_path_scores_the_same_alone_packed_and_in_a_tree(shared):
    update, state, _ = shared
    path = one_call(range(10, 60), range(70, 90), 1.0)

    def logprobs(*others):
        (rows,) = grpo_batch([path, *others], LOSS, [256], 1, False).packed.micro_batches
        return np.asarray(update.score(state.params, rows).logprob)[
            (rows.targets.weight > 0) & (rows.targets.episode == 0)
        ]

    in_tree = logprobs(one_call(range(10, 60), [1, 2, 3], 0.0))
    np.testing.assert_allclose(in_tree, logprobs(), atol=1e-5)
    np.testing.assert_allclose(logprobs(one_call([1] * 77, [2], 0.0)), logprobs(), atol=1e-5)
    np.testing.assert_array_equal(logprobs(one_call(range(10, 60), [3, 9, 8], 0.0)), in_tree)


def targets_for(tokens, sources):
    ones = np.ones(np.shape(tokens), np.float32)
    return blank_targets(*ones.shape)._replace(source=np.array(sources), token=np.array(tokens), weight=ones)


def test_temperature_divides_the_logits(shared):
    policy = dataclasses.replace(shared[2], temperature=0.5)
    scores = chunked_scores(jnp.ones((1, 1, 1)), jnp.array([[1.0], [0.0]]), targets_for([[0]], [[0]]), policy)
    assert scores.logprob.item() == pytest.approx(-0.1269, abs=1e-4)


def test_chunked_and_plain_logprobs_have_the_same_gradient(shared):
    random = np.random.default_rng(0)
    hidden, head = (jnp.array(random.normal(size=shape), jnp.float32) for shape in [(1, 64, 8), (50, 8)])
    targets = targets_for(random.integers(50, size=(1, 768)), random.integers(64, size=(1, 768)))

    def plain(hidden, head):
        return jax.nn.log_softmax(hidden[0] @ head.T)[targets.source[0], targets.token[0]].sum()

    chunked = jax.jit(jax.grad(lambda *x: chunked_scores(*x, targets, shared[2]).logprob.sum(), (0, 1)))
    np.testing.assert_allclose(flat(chunked(hidden, head)), flat(jax.grad(plain, (0, 1))(hidden, head)), atol=2e-4)


def test_the_compiled_step_holds_no_tokens_by_vocabulary_or_tokens_by_tokens_array(tiny_model, shared):
    tokens, policy = 40_960, dataclasses.replace(shared[2], valid_ids=151_669)
    architecture = dataclasses.replace(read_architecture(tiny_model), vocabulary=151_936)
    params = abstract_state(architecture, policy.mesh).params
    rows = Rows(*np.zeros((3, 1, tokens), np.int32), blank_targets(1, tokens))
    accumulate = make_update(architecture, policy, GRPO, OptimizerSettings()).accumulate
    compiled = accumulate.lower(params.trained_weights(), params, rows, np.float32(1)).compile()
    sizes = [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\w\[([\d,]+)\]", compiled.as_text())]
    assert 151_936 < max(sizes) < tokens * tokens / 20
    assert compiled.memory_analysis().temp_size_in_bytes < 2e9


@pytest.mark.ci
def test_splitting_a_row_over_devices_splits_its_memory(tiny_model, shared):
    """A reshape that loses a sharding changes no value, and shows only here."""
    architecture = dataclasses.replace(read_architecture(tiny_model), layers=8)

    def temporary_bytes(rows, **axes):
        policy = dataclasses.replace(shared[2], mesh=mesh_for(tiny_model, fsdp=rows, **axes), remat="none")
        params = abstract_state(architecture, policy.mesh).params
        blank = Rows(*np.zeros((3, rows, 16_384), np.int32), blank_targets(rows, 16_384))
        accumulate = make_update(architecture, policy, GRPO, OptimizerSettings()).accumulate
        compiled = accumulate.lower(params.trained_weights(), params, blank, np.float32(1)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2, sequence=2, tensor=2) < 0.45 * temporary_bytes(1)


def test_the_optimiser_is_pytorchs_adamw_with_clipping(tiny_model):
    update, state, _ = learner(tiny_model, learning_rate=1e-2, weight_decay=0.1)
    weights = torch.tensor(flat(state.params.named_weights()), requires_grad=True)
    optimizer = torch.optim.AdamW([weights], lr=1e-2, betas=(0.9, 0.98), weight_decay=0.1)
    random = np.random.default_rng(0)
    for scale in (1.0, 1e-3, 0.1):  # Clipped, not clipped, clipped.
        grads = jax.tree.map(lambda x, s=scale: random.normal(0, s, x.shape).astype(np.float32), state.adam.mu)
        weights.grad = torch.tensor(flat(grads))
        norm = torch.nn.utils.clip_grad_norm_([weights], 1.0)
        optimizer.step()
        state, stats = update.apply(state, grads)
        assert float(stats.gradient_norm) == pytest.approx(norm.item(), rel=1e-4)
    np.testing.assert_allclose(flat(state.params.named_weights()), weights.detach().numpy(), atol=1e-6)


def test_small_steps_add_up_under_bfloat16_compute(tiny_model):
    update, state, _ = learner(tiny_model, "bfloat16", learning_rate=1e-6)
    state = state._replace(params=jax.tree.map(lambda x: jnp.full_like(x, 0.02), state.params))
    for _ in range(100):
        state, _ = update.apply(state, jax.tree.map(np.ones_like, state.adam.mu))
    np.testing.assert_allclose(0.02 - flat(state.params), 1e-4, rtol=0.01)


def test_the_bfloat16_gradient_points_the_same_way(tiny_model, shared):
    batch = grpo_batch([one_call(range(50), range(n, n + 30), n) for n in range(3)], LOSS, [256], 1, False)
    exact, rough = (
        flat(batch_gradient(u, s.params, batch)[0]) for u, s, _ in (shared, learner(tiny_model, "bfloat16"))
    )
    assert 0 < np.linalg.norm(rough - exact) < 0.05 * np.linalg.norm(exact)


def test_warmup_raises_the_rate_linearly(tiny_model):
    update, state, _ = learner(tiny_model, learning_rate=1e-3, warmup_steps=2)
    rates = []
    for _ in range(3):
        state, stats = update.apply(state, jax.tree.map(np.ones_like, state.adam.mu))
        rates.append(float(stats.learning_rate))
    assert rates == pytest.approx([5e-4, 1e-3, 1e-3])


def test_the_rate_decays_to_a_tenth_and_stays_there():
    rates = [learning_rate(step, OptimizerSettings(learning_rate=1, decay_steps=10)) for step in (5, 10, 99)]
    assert rates == pytest.approx([0.55, 0.1, 0.1])


def test_a_gradient_that_is_not_finite_changes_nothing(shared):
    update, state = shared[0], jax.tree.map(jnp.copy, shared[1])
    broken = token_episode([token_call(None, [1], [2], logprobs=[math.nan])], 1.0)
    state, metrics = policy_step(update, state, [grpo_batch([broken, one_call([1], [3], 0.0)], LOSS, [256], 1, False)])
    assert metrics["update_skipped"]
    np.testing.assert_array_equal(flat(state), flat(shared[1]))


def test_a_gap_over_no_tokens_is_null(shared):
    batch = grpo_batch([token_episode([], None)], LOSS, [256], 1, True)
    _, metrics = policy_step(shared[0], jax.tree.map(jnp.copy, shared[1]), [batch])
    assert (metrics["logprob_gap_max"], metrics["logprob_gap_tokens"]) == (None, 0)


def test_losses_refuse_to_broadcast():
    with pytest.raises(ValueError, match="one shape"):
        clipped_policy_loss(jnp.zeros((2, 3)), jnp.zeros((2, 3)), jnp.zeros((2, 1)), 0.2, 0.28)
