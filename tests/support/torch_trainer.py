"""GRPO in plain PyTorch, written from its formulas: one sequence for each call, and no tree, packing or padding."""

import numpy as np
import torch

from hs_jax.core.trajectory.tree import token_ids


def call_logprobs(model, calls, index, temperature=1.0):
    ids, sampled = token_ids(calls, index), calls[index].tokens.sampled
    logits = model(torch.tensor([ids[:-1]]), logits_to_keep=len(sampled)).logits[0]
    return torch.log_softmax(logits / temperature, -1)[range(len(sampled)), list(sampled)]


def train(model, batches, learning_rate):
    """One update for each batch of episodes, with the defaults of the config."""
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.98), weight_decay=0.01)
    for episodes in batches:
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)  # AdamW would skip a step whose groups are all flat.
        trained = [(e, index) for e in episodes for index, call in enumerate(e.calls) if call.role == "main"]
        tokens = sum(len(episode.calls[index].tokens.sampled) for episode, index in trained)
        for episode, index in trained:
            rewards = np.array([other.reward for other in episodes if other.group == episode.group])
            if advantage := (episode.reward - rewards.mean()) / (rewards.std() + 1e-6):
                logprobs = call_logprobs(model, episode.calls, index)
                ratio = (logprobs - logprobs.detach()).exp()
                gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
                rollout = torch.tensor(episode.calls[index].tokens.logprobs)
                correction = (logprobs.detach() - rollout).exp().clamp(max=2)
                (-(correction * gain).sum() / tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
