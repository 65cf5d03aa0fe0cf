import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hs_jax.learning.model.ops import policy_logits
from hs_jax.learning.update.scoring import Chunk, score_targets

TEMPERATURE, VALID_IDS, VOCABULARY, WIDTH, CHUNK = 0.7, 45, 50, 8, 16


def logits_of(states, head):
    return policy_logits(states, head, TEMPERATURE, VALID_IDS)


@pytest.mark.parametrize("count", [5, 3 * CHUNK, 4 * CHUNK + 7])
def test_scores_and_their_gradients_are_pytorchs_whatever_the_padding_holds(count):
    import torch

    random = np.random.default_rng(count)
    states, head, cotangents = (
        random.standard_normal(shape, np.float32) for shape in [(count, WIDTH), (VOCABULARY, WIDTH), (2, count)]
    )
    token, real = random.integers(VALID_IDS, size=count), np.arange(count) % 5 > 0
    real[CHUNK : 2 * CHUNK] = False  # A chunk that is skipped, before one that is not.
    states[~real] *= 1000  # Their exponentials overflow.

    def scores(states, head):
        return jnp.stack(score_targets(logits_of, Chunk(states, token, real), head, head, CHUNK))

    found, pull_back = jax.vjp(jax.jit(scores), states, head)

    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (states, head)]
    policy = torch.distributions.Categorical(logits=inputs[0] @ inputs[1][:VALID_IDS].T / TEMPERATURE)
    expected = torch.stack([policy.log_prob(torch.tensor(token)), policy.entropy()]) * torch.tensor(real)
    gradients = torch.autograd.grad(expected, inputs, torch.tensor(cotangents))
    for ours, theirs in zip([found, *pull_back(cotangents)], [expected.detach(), *gradients], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-5)
