import jax
import jax.numpy as jnp
import numpy as np
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from hs_jax.learning.kernels.tree_recurrence import tree_recurrence
from hs_jax.learning.model.delta_rule import Signals
from tests.support.models import mesh_for

TOKENS, HEADS, WIDTH = 128, 2, 8


def test_heads_that_forget_within_a_token_get_their_exact_gradient(tiny_model):
    """The reference goes token by token. With differences of running sums, the decay's gradient is off by 1%."""
    random, mesh = np.random.default_rng(0), mesh_for(tiny_model)
    channels, weights = (random.normal(size=(1, TOKENS, HEADS, n * WIDTH)).astype("f") for n in (3, 1))
    log_decay, beta = (random.uniform(*span, (1, TOKENS, HEADS, 1)).astype("f") for span in ((-20, -10), (0, 1)))
    only_the_token = jnp.zeros((HEADS, 3 * WIDTH, 2)).at[..., -1].set(1)

    def loss(signals):
        return jnp.sum(weights * tree_recurrence(signals, only_the_token, jnp.array([[-1, 0]]), WIDTH, mesh))

    ours = jax.jit(jax.grad(loss))(Signals(channels, log_decay, beta))

    theirs = Signals(*(torch.tensor(x, requires_grad=True) for x in (channels, log_decay, beta)))
    q, k, v = torch.nn.functional.silu(theirs.channels).split(WIDTH, -1)
    gates = theirs.log_decay[..., 0], theirs.beta[..., 0]
    out, _ = torch_recurrent_gated_delta_rule(q, k, v, *gates, use_qk_l2norm_in_kernel=True)
    (out * torch.tensor(weights)).sum().backward()
    errors = [np.linalg.norm(a - b.grad.numpy()) / b.grad.norm().item() for a, b in zip(ours, theirs, strict=True)]
    assert max(errors) < 1e-5, errors
