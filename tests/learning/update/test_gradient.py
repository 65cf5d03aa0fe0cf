"""The tree gradient against PyTorch's, where every call is a sequence of its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from hs_jax.core.settings import LoraSettings, LossSettings, OptimizerSettings
from hs_jax.core.trajectory.tree import token_ids
from hs_jax.learning.model.architecture import read_architecture, with_lora
from hs_jax.learning.model.huggingface import load_decoder, save_model
from hs_jax.learning.model.sharding import rows_per_batch
from hs_jax.learning.update.batch import grpo_batch
from hs_jax.learning.update.forward import Policy
from hs_jax.learning.update.objective import policy_objective
from hs_jax.learning.update.programs import make_update
from hs_jax.learning.update.state import initial_state
from hs_jax.learning.update.step import batch_gradient, with_logprobs
from tests.support.episodes import token_call, token_episode
from tests.support.models import (
    VALID_IDS,
    assert_gradients_match,
    mesh_for,
    torch_gradients,
    torch_model,
    write_model,
    write_moe,
)

TEMPERATURE, RESPONSE_TOKENS = 0.7, 100
REWARDS = {"a": [1.0, 0.0, 0.25, None], "b": [0.0, 0.5, 0.5], "flat": [1.0, 1.0]}


def call_logprobs(model, calls, index):
    ids, sampled = token_ids(calls, index), calls[index].tokens.sampled
    logits = model(torch.tensor([ids])).logits[0, -len(sampled) - 1 : -1, :VALID_IDS]
    logprobs = torch.log_softmax(logits / TEMPERATURE, dim=-1)
    return logprobs[range(len(sampled)), list(sampled)], -(logprobs.exp() * logprobs).sum(-1)


def make_episodes(model):
    """Shared prompts, replies that begin alike, a summary, a second segment and a failure."""
    random = np.random.default_rng(0)

    def ids(low, high):
        return random.integers(VALID_IDS, size=random.integers(low, high)).tolist()

    system, episodes, old = ids(90, 91), [], []
    for task, rewards in REWARDS.items():
        prompt, opening = system + ids(20, 40), ids(3, 4)
        for reward in rewards:
            shapes = [
                (None, prompt, opening + ids(5, 30), "main"),
                (0, ids(5, 20), ids(5, 30), "main"),
                (0, ids(5, 10), ids(5, 10), "summary"),
                (None, prompt + ids(10, 20), ids(5, 30), "main"),
            ]
            calls = [token_call(*shape) for shape in shapes]
            with torch.no_grad():
                current = [call_logprobs(model, calls, index)[0].numpy() for index in range(len(calls))]
            before = [logprobs + random.normal(0, 0.3, len(logprobs)) for logprobs in current]
            rollout = [logprobs + random.normal(0, 0.7, len(logprobs)) for logprobs in before]
            calls = [token_call(*shape, logprobs) for shape, logprobs in zip(shapes, rollout, strict=True)]
            episodes.append(token_episode(calls, reward, task))
            old.append(before)
    return episodes, old


def flat_backward(model, reference, episodes, old, loss):
    total, count, binds = 0, 0, np.zeros(3)
    for episode, old_logprobs in zip(episodes, old, strict=True):
        if episode.reward is None:
            continue
        peers = np.array([reward for reward in REWARDS[episode.task] if reward is not None])
        advantage = float((episode.reward - peers.mean()) / (1 if loss.algorithm == "dr_grpo" else peers.std() + 1e-6))
        for index, call in enumerate(episode.calls):
            weight = 1 if call.role == "main" else loss.summary_weight
            logprobs, entropy = call_logprobs(model, episode.calls, index)
            before = torch.tensor(old_logprobs[index], dtype=torch.float32)
            ratio, correction = (logprobs - before).exp(), (before - torch.tensor(call.tokens.logprobs)).exp()
            terms = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage) * correction.clamp(max=2)
            drift = call_logprobs(reference, episode.calls, index)[0].detach() - logprobs if loss.kl else 0 * logprobs
            total += weight * (terms + loss.kl * (drift.exp() - drift - 1) - loss.entropy * entropy).sum()
            count += weight * len(logprobs)
            bound = [(ratio < 0.8) & (advantage < 0), (ratio > 1.28) & (advantage > 0), correction > 2]
            binds += [weight * int(mask.sum()) for mask in bound]
    assert binds.min() >= 10, "both clip bounds and the cap bind"
    if loss.algorithm == "dr_grpo":
        count = RESPONSE_TOKENS * sum(episode.reward is not None for episode in episodes)
    (total / count).backward()
    return (total / count).item()


def with_old_logprobs(batch, old):
    def fill(rows):
        t, column = rows.targets, np.zeros(rows.targets.token.shape, np.float32)
        for place in zip(*np.nonzero(t.weight), strict=True):
            column[place] = np.concatenate(old[t.episode[place]])[t.offset[place]]
        return rows._replace(old_logprob=column)

    batch.packed.micro_batches[:] = map(fill, batch.packed.micro_batches)
    return batch


def update_for(architecture, mesh, loss, remat="layers"):
    policy = Policy(mesh, jnp.dtype("float32"), remat, TEMPERATURE, VALID_IDS)
    return make_update(architecture, policy, functools.partial(policy_objective, settings=loss), OptimizerSettings())


def batch_for(episodes, old, mesh, loss):
    batch = with_old_logprobs(grpo_batch(episodes, loss, [512], rows_per_batch(mesh), True, RESPONSE_TOKENS), old)
    assert batch.packed.tree_tokens < batch.packed.flat_tokens / 2
    return batch


UNTIED = functools.partial(write_model, tie_word_embeddings=False)


@pytest.mark.parametrize(
    ("write", "axes", "remat", "loss"),
    [
        (write_model, {}, "layers", LossSettings()),
        (UNTIED, {}, "keep_matmuls", LossSettings(kl=0.1, entropy=0.05, summary_weight=0.5)),
        (write_model, {"data": 2, "fsdp": 2, "tensor": 2}, "layers", LossSettings()),
        (UNTIED, {"fsdp": 8}, "none", LossSettings(kl=0.1, entropy=0.05)),
        (write_model, {"fsdp": 2, "sequence": 4}, "layers", LossSettings(algorithm="dr_grpo")),
        (functools.partial(write_moe, norm_topk_prob=False), {}, "layers", LossSettings()),
        (write_moe, {"fsdp": 2, "expert": 4}, "layers", LossSettings()),
        pytest.param(
            write_moe, {"expert": 2, "sequence": 2, "tensor": 2}, "none", LossSettings(), marks=pytest.mark.ci
        ),
    ],
)
def test_the_tree_gradient_equals_a_flat_pytorch_gradient(tmp_path, write, axes, remat, loss):
    folder, initial = write(tmp_path / "policy"), write(tmp_path / "reference", seed=1)
    model, architecture, mesh = torch_model(folder), read_architecture(folder), mesh_for(folder, **axes)
    episodes, old = make_episodes(model)
    expected_loss = flat_backward(model, torch_model(initial), episodes, old, loss)

    update, batch = update_for(architecture, mesh, loss, remat), batch_for(episodes, old, mesh, loss)
    if loss.kl:
        batch = with_logprobs(batch, "reference_logprob", update, load_decoder(initial, mesh))
    grads, stats = batch_gradient(update, load_decoder(folder, mesh), batch)
    assert sum(part.loss.sum() for part in stats) == pytest.approx(expected_loss, rel=1e-4, abs=1e-6)
    assert_gradients_match(grads, torch_gradients(model, architecture))


@pytest.mark.ci
@pytest.mark.parametrize(("write", "axes"), [(write_model, {"fsdp": 2, "tensor": 2}), (write_moe, {"expert": 2})])
def test_the_adapters_gradients_follow_from_pytorchs_by_the_chain_rule(tmp_path, write, axes):
    folder, loss, random = write(tmp_path / "base"), LossSettings(), np.random.default_rng(0)
    plain, mesh = read_architecture(folder), mesh_for(folder, **axes)
    update = update_for(with_lora(plain, LoraSettings(rank=4, alpha=6)), mesh, loss)
    params = initial_state(load_decoder(folder, mesh), update.state).params
    trained = params.trained_weights()
    params = params.with_weights({n: w + random.normal(0, 0.1, w.shape).astype(np.float32) for n, w in trained.items()})

    w, targets = jax.device_get(params.named_weights()), ["query", "key", "value", "output", "gate", "up", "down"]
    save_model(w | {n: w[n] + 1.5 * w[f"{n}_lora_b"] @ w[f"{n}_lora_a"] for n in targets}, folder, tmp_path / "merged")
    model = torch_model(tmp_path / "merged")
    episodes, old = make_episodes(model)
    flat_backward(model, model, episodes, old, loss)
    whole = torch_gradients(model, plain)
    expected = {f"{n}_lora_a": 1.5 * w[f"{n}_lora_b"].mT @ whole[n] for n in targets}
    expected |= {f"{n}_lora_b": 1.5 * whole[n] @ w[f"{n}_lora_a"].mT for n in targets}
    assert_gradients_match(batch_gradient(update, params, batch_for(episodes, old, mesh, loss))[0], expected)
