"""PPO against a plain PyTorch version, in which every path is a sequence of its own with a mask."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

from hs_jax.core.settings import LossSettings, OptimizerSettings, PpoSettings, Settings
from hs_jax.core.trajectory.tree import path_to, token_ids
from hs_jax.jobs.training.updates import make_updates
from hs_jax.learning.kernels.choice import PORTABLE
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.huggingface import load_decoder, save_model
from hs_jax.learning.update.advantages import generalised_advantages
from hs_jax.learning.update.batch import grpo_batch, split_into_minibatches
from hs_jax.learning.update.ppo import ppo_batches
from hs_jax.learning.update.state import initial_state
from hs_jax.learning.update.step import batch_gradient, critic_step, policy_step, score
from tests.support.episodes import token_call, token_episode
from tests.support.models import VALID_IDS, assert_gradients_match, mesh_for, torch_gradients, torch_model

LOSS = LossSettings(algorithm="ppo", subagent_weight=1.0)
RATE, VALUE_CLIP = 3e-3, 0.2
LEAVES = (2, 3, 4)


@pytest.fixture(scope="module")
def updates(tiny_model):
    optimizer, ppo = (
        OptimizerSettings(learning_rate=RATE),
        PpoSettings(value_clip=VALUE_CLIP, critic_learning_rate=RATE),
    )
    settings = Settings(loss=LOSS, optimizer=optimizer, ppo=ppo)
    return make_updates(settings, read_architecture(tiny_model), mesh_for(tiny_model), PORTABLE, VALID_IDS, False)


@pytest.fixture
def states(tiny_model, updates):
    return {role: initial_state(load_decoder(tiny_model, mesh_for(tiny_model)), u.state) for role, u in updates.items()}


@pytest.fixture(scope="module")
def episodes():
    """Each has three turns, a sub-agent that forks after the first, and a second segment."""
    random = np.random.default_rng(0)

    def call(parent, role="main", prompt=()):
        context, sampled = (random.integers(VALID_IDS, size=random.integers(3, 12)) for _ in range(2))
        return token_call(parent, [*prompt, *context], sampled, role, random.normal(-7, 0.5, len(sampled)))

    def episode(reward, task):
        calls = [call(None, prompt=range(20)), call(0), call(1), call(0, "subagent"), call(None, prompt=range(20))]
        return token_episode(calls, reward, task)

    return [episode(*pair) for pair in [(1.0, "a"), (None, "a"), (0.0, "a"), (0.25, "b"), (1.0, "b")]]


def with_head(blank, head):
    return blank.with_weights({"value_head": blank.named_weights()["value_head"] + head})


def sequences(episodes):
    """For each path: its episode and ids, and for each predicted token its (call, index) if the policy sampled it."""
    for episode in episodes:
        for leaf in LEAVES if episode.reward is not None else ():
            owners = []
            for number in path_to(episode.calls, leaf):
                tokens = episode.calls[number].tokens
                owners += [None] * len(tokens.context) + [(number, index) for index in range(len(tokens.sampled))]
            yield episode, torch.tensor(token_ids(episode.calls, leaf)), owners[1:]


def logprobs_of(model, ids):
    return model(ids[None]).logits[0, :-1, :VALID_IDS].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def torch_ppo(policy, critic, head, old_head, episodes, settings):
    tokens = {}
    for number, (episode, ids, owners) in enumerate(sequences(episodes)):
        logprobs, hidden = logprobs_of(policy, ids), critic.model(ids[None]).last_hidden_state[0, :-1]
        old_values, next_value, advantage, reward = (hidden @ old_head).detach(), 0, 0, episode.reward
        for t in reversed(range(len(owners))):
            if owners[t]:
                error = reward + settings.gamma * next_value - old_values[t]
                advantage = error + settings.gamma * settings.gae_lambda * advantage
                next_value, reward = old_values[t], 0
                rollout = episode.calls[owners[t][0]].tokens.logprobs[owners[t][1]]
                key = (number if settings.form == "paths" else id(episode), owners[t])
                row = (logprobs[t], torch.tensor(rollout), hidden[t] @ head, old_values[t], advantage)
                tokens.setdefault(key, []).append(torch.stack(row))
    logprob, rollout, value, old, advantage = torch.stack([torch.stack(rows).mean(0) for rows in tokens.values()]).T
    old, advantage = old.detach(), advantage.detach()

    plain, clipped = (value - advantage - old) ** 2, ((value - old).clamp(-VALUE_CLIP, VALUE_CLIP) - advantage) ** 2
    assert 10 < (clipped > plain + 1e-4).sum() < len(plain) / 2, "the value clip binds for some"
    explained = 1 - advantage.var() / (advantage + old).var()
    if settings.whiten:
        advantage = (advantage - advantage.mean()) / advantage.std(correction=0)
    correction = (logprob.detach() - rollout).exp().clamp(max=2)
    losses = -(correction * (logprob - logprob.detach()).exp() * advantage).mean(), torch.max(plain, clipped).mean() / 2
    sum(losses).backward()
    return *(loss.item() for loss in losses), explained.item()


@pytest.mark.parametrize(
    "settings",
    [PpoSettings(), PpoSettings(0.9, 0.8, whiten=False), PpoSettings(0.9, 0.8, form="tree")],
    ids=["paper", "paths", "tree"],
)
def test_losses_and_gradients_equal_pytorchs(tiny_model, updates, states, episodes, settings):
    old_head, change = np.random.default_rng(0).normal(0, 0.05, (2, 32)).astype(np.float32)
    head, policy, critic = torch.tensor(old_head + change, requires_grad=True), *map(torch_model, [tiny_model] * 2)
    policy_loss, value_loss, explained = torch_ppo(policy, critic, head, torch.tensor(old_head), episodes, settings)

    before, now = (with_head(states["critic"].params, h) for h in (old_head, old_head + change))
    (batch,) = ppo_batches(
        [episodes], lambda rows: [score(updates["critic"], before, r) for r in rows], LOSS, settings, [256], 1
    )
    architecture = read_architecture(tiny_model)
    grads, stats = batch_gradient(updates["policy"], states["policy"].params, batch)
    assert sum(part.loss.sum() for part in stats) == pytest.approx(policy_loss, rel=1e-4, abs=1e-6)
    assert_gradients_match(grads, torch_gradients(policy, architecture))

    expected = torch_gradients(critic, architecture) | {"value_head": head.grad.numpy()[None]}
    assert_gradients_match(batch_gradient(updates["critic"], now, batch)[0], expected)
    _, metrics = critic_step(updates["critic"], states["critic"]._replace(params=now), [batch])
    assert metrics["critic_loss"] == pytest.approx(value_loss, rel=1e-4)
    assert metrics["explained_variance"] == pytest.approx(explained, rel=1e-3, abs=1e-5)


def test_observations_neither_stop_the_reward_nor_leak_their_values():
    episode = token_episode([token_call(None, [1], [2, 3]), token_call(0, [4, 5], [6])], 1.0)
    by_source = np.array([0.2, 0.4, 100, 100, 0.6], np.float32)
    (batch,) = ppo_batches(
        [[episode]], lambda rows: [by_source[rows[0].targets.source]], LOSS, PpoSettings(whiten=False), [256], 1
    )
    targets = batch.packed.micro_batches[0].targets
    assert targets.advantage[0, :4] == pytest.approx([0.8, 0.6, 0.4, 0])
    assert targets.value_target[0, :3] == pytest.approx([1, 1, 1])


def test_gae_with_lambda_0_is_the_temporal_difference():
    assert generalised_advantages(np.array([0.2, 0.4]), 1, gamma=0.5, gae_lambda=0) == pytest.approx([0, 0.6])


def test_a_critic_starts_at_zero_and_a_value_does_not_see_its_own_token(updates, states):
    def values(critic, sampled):
        (rows,) = grpo_batch([token_episode([token_call(None, [1], sampled)], 1)], LOSS, [256], 1, False).packed[0]
        return score(updates["critic"], critic, rows)[0, :3]

    blank = states["critic"].params
    assert not values(blank, [2, 3, 4]).any()
    critic = with_head(blank, 1)
    assert (values(critic, [2, 3, 4]) == values(critic, [2, 9, 4])).tolist() == [True, True, False]


def test_the_critic_learns_to_explain_the_rewards(updates, states, episodes):
    state, explained = states["critic"], []
    for _ in range(30):
        values = functools.partial(score, updates["critic"], state.params)
        batches = ppo_batches([episodes], lambda rows, f=values: list(map(f, rows)), LOSS, PpoSettings(), [256], 1)
        state, metrics = critic_step(updates["critic"], state, batches)
        explained.append(metrics["explained_variance"])
    assert explained[0] == 0 < 0.5 < explained[-1]


def test_whitening_spans_the_minibatches_and_survives_an_empty_one(episodes):
    def blank(rows):
        return [np.zeros(r.token.shape, np.float32) for r in rows]

    lost, won, failed = ppo_batches([episodes[2:3], episodes[:1], episodes[1:2]], blank, LOSS, PpoSettings(), [256], 1)
    assert lost.advantages[0] < -0.5 < 0.5 < won.advantages[0]
    assert (failed.packed.micro_batches, failed.advantages.tolist()) == ([], [0])


def test_several_updates_on_a_batch_follow_pytorchs(tiny_model, updates, states, episodes, tmp_path):
    parts, model = split_into_minibatches(episodes, 2, seed=0), torch_model(tiny_model)
    assert sorted([e.task for e in part] for part in parts) == [["a"] * 3, ["b"] * 2]
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, betas=(0.9, 0.98), weight_decay=0.01)

    def columns(part):
        rewards, rows = np.array([e.reward for e in part if e.reward is not None]), {}
        for episode, ids, owners in sequences(part):
            advantage = (episode.reward - rewards.mean()) / (rewards.std() + 1e-6)
            for logprob, owner in zip(logprobs_of(model, ids), owners, strict=True):
                if owner:
                    rollout = episode.calls[owner[0]].tokens.logprobs[owner[1]]
                    rows[id(episode), owner] = torch.stack([logprob, *torch.tensor([rollout, float(advantage)])])
        return torch.stack(list(rows.values())).T

    before = [columns(part).detach() for part in parts]
    for part, (old, rollout, advantage) in [*zip(parts, before, strict=True)] * 2:
        ratio = (columns(part)[0] - old).exp()
        loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage) * (old - rollout).exp().clamp(max=2)
        optimizer.zero_grad()
        loss.mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    batches = [grpo_batch(part, dataclasses.replace(LOSS, algorithm="grpo"), [256], 1, True) for part in parts]
    state, metrics = policy_step(updates["policy"], states["policy"], batches, epochs=2)
    assert metrics["clip_fraction"] > 0.05
    gap = torch.cat([(old - rollout).abs() for old, rollout, _ in before])
    assert (metrics["logprob_gap_tokens"], metrics["logprob_gap_mean"]) == pytest.approx(
        (len(gap), gap.mean().item()), rel=1e-4
    )
    save_model(state.params.named_weights(), tiny_model, tmp_path)
    start, ours, theirs = (
        torch.nn.utils.parameters_to_vector(m.parameters())
        for m in (torch_model(tiny_model), torch_model(tmp_path), model)
    )
    assert (ours - theirs).norm() < 1e-3 * (theirs - start).norm()
