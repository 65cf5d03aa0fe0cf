"""The tree gradient against PyTorch's, where every call is a sequence of its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from hs_jax.learn.batch import grpo_batch
from hs_jax.learn.logprobs import Policy
from hs_jax.learn.objective import grpo_objective
from hs_jax.learn.step import batch_gradient
from hs_jax.learn.update import make_update
from hs_jax.model.decoder import weight_table
from hs_jax.model.huggingface import load_decoder
from hs_jax.model.sharding import rows_per_batch
from hs_jax.settings import LossSettings, OptimizerSettings
from hs_jax.trajectory.tree import token_ids
from tests.support.episodes import token_call, token_episode
from tests.support.models import VALID_IDS, mesh_for, torch_model, write_model

TEMPERATURE = 0.7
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


def flat_gradient(model, reference, episodes, old, loss):
    total, count, binds = 0, 0, np.zeros(3)
    for episode, old_logprobs in zip(episodes, old, strict=True):
        if episode.reward is None:
            continue
        peers = np.array([reward for reward in REWARDS[episode.task] if reward is not None])
        advantage = float((episode.reward - peers.mean()) / (peers.std() + 1e-6))
        for index, call in enumerate(episode.calls):
            weight = 1 if call.role == "main" else loss.summary_weight
            logprobs, entropy = call_logprobs(model, episode.calls, index)
            before = torch.tensor(old_logprobs[index], dtype=torch.float32)
            ratio, correction = (logprobs - before).exp(), (before - torch.tensor(call.tokens.logprobs)).exp()
            terms = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage) * correction.clamp(max=2)
            drift = call_logprobs(reference, episode.calls, index)[0].detach() - logprobs
            total += weight * (terms + loss.kl * (drift.exp() - drift - 1) - loss.entropy * entropy).sum()
            count += weight * len(logprobs)
            bound = [(ratio < 0.8) & (advantage < 0), (ratio > 1.28) & (advantage > 0), correction > 2]
            binds += [weight * int(mask.sum()) for mask in bound]
    assert binds.min() >= 10, "both clip bounds and the cap bind"
    (total / count).backward()
    return {name: weight.grad.numpy() for name, weight in model.named_parameters()}, (total / count).item()


def with_old_logprobs(batch, old):
    def fill(rows):
        t, column = rows.targets, np.zeros(rows.targets.token.shape, np.float32)
        for place in zip(*np.nonzero(t.weight), strict=True):
            column[place] = np.concatenate(old[t.episode[place]])[t.offset[place]]
        return rows._replace(old_logprob=column)

    batch.packed.micro_batches[:] = map(fill, batch.packed.micro_batches)
    return batch


@pytest.mark.parametrize(
    ("shape", "tied", "remat", "loss"),
    [
        ((1, 1, 1), True, "layers", LossSettings()),
        ((1, 1, 1), False, "keep_matmuls", LossSettings(kl=0.1, entropy=0.05, summary_weight=0.5)),
        ((2, 2, 2), True, "layers", LossSettings()),
        ((1, 8, 1), False, "none", LossSettings(kl=0.1, entropy=0.05)),
    ],
)
def test_the_tree_gradient_equals_a_flat_pytorch_gradient(tmp_path, shape, tied, remat, loss):
    folder = write_model(tmp_path / "policy", tie_word_embeddings=tied)
    initial = write_model(tmp_path / "reference", tie_word_embeddings=tied, seed=1)
    model = torch_model(folder)
    episodes, old = make_episodes(model)
    expected, expected_loss = flat_gradient(model, torch_model(initial), episodes, old, loss)

    mesh = mesh_for(folder, *shape)
    params = load_decoder(folder, mesh)
    policy = Policy(mesh, jnp.dtype("float32"), remat, TEMPERATURE, VALID_IDS)
    update = make_update(
        params.architecture, policy, functools.partial(grpo_objective, settings=loss), OptimizerSettings()
    )
    batch = with_old_logprobs(grpo_batch(episodes, loss, [512], rows_per_batch(mesh), skip_flat_groups=True), old)
    assert batch.packed.tree_tokens < batch.packed.flat_tokens / 2
    grads, stats = batch_gradient(update, params, batch, load_decoder(initial, mesh) if loss.kl else None)

    assert sum(part.loss.sum() for part in stats) == pytest.approx(expected_loss, rel=1e-4, abs=1e-6)
    errors = {}
    for name, found in jax.device_get(grads.named_weights()).items():
        pattern = weight_table(params.architecture)[name].hugging_face_name
        for layer, part in enumerate(found if "{}" in pattern else [found]):
            wanted = expected[pattern.format(layer)]
            errors[pattern.format(layer)] = np.linalg.norm(part - wanted) / np.linalg.norm(wanted)
    print(f"worst relative error of a tensor: {max(errors.values()):.1e}")
    assert errors.keys() == expected.keys()
    assert max(errors.values()) < 1e-4, errors
