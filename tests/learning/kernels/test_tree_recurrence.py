import jax
import jax.numpy as jnp
import numpy as np
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from hs_jax.learning.kernels.tree_recurrence import all_heads, tree_recurrence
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


def test_all_heads_at_once_as_on_an_accelerator_give_the_same_values_and_gradients(tiny_model):
    random, mesh, parent = np.random.default_rng(0), mesh_for(tiny_model), jnp.array([-1, 0, 0, -1, 2, 1, 3, 2])
    channels, filters, weights = (random.normal(size=shape) for shape in ((32, 3, 24), (3, 24, 4), (32, 6, 8)))
    signals = Signals(channels, -random.random((32, 3, 2)) / 5, random.random((32, 3, 2)))

    def here(signals, filters):
        return tree_recurrence(Signals(*(x[None] for x in signals)), filters, parent[None], 4, mesh)[0]

    def results(recur):
        out, pull_back = jax.vjp(recur, signals, filters)
        return out, pull_back(weights.astype("f"))

    both = jax.jit(lambda: (results(here), results(lambda *inputs: all_heads(*inputs, parent, 4))))()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), *both)
