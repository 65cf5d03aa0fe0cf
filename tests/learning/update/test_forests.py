"""Each family's tree gradient on random forests, against PyTorch's, where every call is a sequence of its own."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from hs_jax.core.settings import LoraSettings, OptimizerSettings
from hs_jax.core.trajectory.tree import token_ids
from hs_jax.learning.model.architecture import read_architecture, with_lora
from hs_jax.learning.model.huggingface import load_decoder, save_model
from hs_jax.learning.model.sharding import rows_per_batch
from hs_jax.learning.update.batch import token_mean_batch
from hs_jax.learning.update.forward import Policy
from hs_jax.learning.update.objective import sft_objective, value_objective
from hs_jax.learning.update.paths import episode_paths
from hs_jax.learning.update.programs import make_update
from hs_jax.learning.update.rows import CHUNK, row_form
from hs_jax.learning.update.state import initial_state
from hs_jax.learning.update.step import batch_gradient
from tests.support.episodes import token_call
from tests.support.models import FAMILIES, VALID_IDS, assert_gradients_match, mesh_for, torch_gradients, torch_model

ROW, ci = 1024, pytest.mark.ci


def random_forest(seed):
    """Calls that branch wherever their lengths fall, and one that ends exactly with a chunk and has two children."""
    random = np.random.default_rng(seed)

    def ids(low, high):
        return random.integers(VALID_IDS, size=random.integers(low, high)).tolist()

    system = ids(2 * CHUNK - 9, 2 * CHUNK - 8)
    calls = [token_call(None, system, ids(9, 10)), token_call(None, system[:70], ids(1, 9)), token_call(None, [5], [6])]
    for parent in [0, 0, *random.integers(2 + np.arange(6)).tolist()]:
        calls.append(token_call(parent, ids(1, 70), ids(1, 40)))
    return calls


def batch_of(calls, architecture, mesh, change=lambda targets: targets):
    paths = [path._replace(targets=change(path.targets)) for path in episode_paths(calls, 0, 0, {"main": 1})]
    batch = token_mean_batch(paths, [ROW], rows_per_batch(mesh), form=row_form(architecture))
    assert batch.packed.tree_tokens < 0.8 * batch.packed.flat_tokens
    return batch


def flat_backward(calls, loss_of):
    """`loss_of` takes a call's ids and how many of them were sampled, and gives the loss of each of those."""
    losses = [loss_of(torch.tensor(token_ids(calls, n)), len(call.tokens.sampled)) for n, call in enumerate(calls)]
    torch.cat(losses).mean().backward()


def cross_entropy(model, ids, count):
    logits = model(ids[None]).logits[0, -count - 1 : -1, :VALID_IDS]
    return torch.nn.functional.cross_entropy(logits, ids[-count:], reduction="none")


def update_for(architecture, mesh, remat="layers", objective=sft_objective):
    policy = Policy(mesh, jnp.dtype("float32"), remat, 1.0, VALID_IDS)
    return make_update(architecture, policy, objective, OptimizerSettings())


@pytest.mark.parametrize(
    ("kind", "axes", "remat", "seeds"),
    [
        ("qwen3_5", {}, "layers", [0, 1]),
        pytest.param("qwen3_5_text", {"fsdp": 2, "sequence": 2, "tensor": 2}, "keep_matmuls", [2, 3], marks=ci),
        pytest.param("qwen3_5_moe", {"data": 2, "expert": 2, "tensor": 2}, "layers", [4, 5], marks=ci),
        pytest.param("qwen3_5_moe_text", {"sequence": 4}, "none", [6], marks=pytest.mark.full),
        pytest.param("qwen2", {"fsdp": 2, "tensor": 2}, "layers", [7], marks=ci),
        pytest.param("smollm3", {}, "layers", [8], marks=ci),
        pytest.param("mistral", {}, "layers", [9], marks=ci),
    ],
)
def test_the_tree_gradient_equals_a_flat_pytorch_gradient(tmp_path, kind, axes, remat, seeds):
    folder = FAMILIES[kind](tmp_path)
    architecture, mesh = read_architecture(folder), mesh_for(folder, **axes)
    update, params = update_for(architecture, mesh, remat), load_decoder(folder, mesh)
    for calls in map(random_forest, seeds):
        flat_backward(calls, functools.partial(cross_entropy, model := torch_model(folder)))
        grads, _ = batch_gradient(update, params, batch_of(calls, architecture, mesh))
        assert_gradients_match(grads, torch_gradients(model, architecture))


def test_a_recurrent_model_refuses_rows_that_branch_inside_chunks(tmp_path):
    folder = FAMILIES["qwen3_5"](tmp_path)
    architecture, mesh = read_architecture(folder), mesh_for(folder)
    batch = batch_of(random_forest(0), dataclasses.replace(architecture, recurrence=None), mesh)
    with pytest.raises(ValueError, match="packed in chunks"):
        batch_gradient(update_for(architecture, mesh), load_decoder(folder, mesh), batch)


@ci
def test_a_recurrent_models_adapters_follow_from_pytorchs_gradient_by_the_chain_rule(tmp_path):
    folder, random, calls = FAMILIES["qwen3_5_moe"](tmp_path / "base"), np.random.default_rng(0), random_forest(10)
    plain, mesh = read_architecture(folder), mesh_for(folder)
    update = update_for(with_lora(plain, LoraSettings(rank=4, alpha=6)), mesh)
    params = initial_state(load_decoder(folder, mesh), update.state).params
    trained = params.trained_weights()
    params = params.with_weights(
        {n: w + random.normal(0, 0.02, w.shape).astype(np.float32) for n, w in trained.items()}
    )

    mlp = [shared + name for shared in ("", "shared_") for name in ("gate", "up", "down")]
    targets = [
        "query",
        "key",
        "value",
        "output",
        *mlp,
        *(f"recurrent_{n}" for n in ["qkv", "output_gate", "output", *mlp]),
    ]
    w = jax.device_get(params.named_weights())
    save_model(w | {n: w[n] + 1.5 * w[f"{n}_lora_b"] @ w[f"{n}_lora_a"] for n in targets}, folder, tmp_path / "merged")
    flat_backward(calls, functools.partial(cross_entropy, model := torch_model(tmp_path / "merged")))
    whole = torch_gradients(model, plain)
    expected = {f"{n}_lora_a": 1.5 * w[f"{n}_lora_b"].mT @ whole[n] for n in targets}
    expected |= {f"{n}_lora_b": 1.5 * whole[n] @ w[f"{n}_lora_a"].mT for n in targets}
    assert_gradients_match(batch_gradient(update, params, batch_of(calls, plain, mesh))[0], expected)


@ci
def test_a_recurrent_critics_gradient_equals_pytorchs(tmp_path):
    folder, calls = FAMILIES["qwen3_5"](tmp_path), random_forest(11)
    plain, mesh, model = read_architecture(folder), mesh_for(folder), torch_model(folder)
    head = torch.randn(1, plain.width, generator=torch.manual_seed(0), requires_grad=True)

    def squared_error(ids, count):
        return 0.5 * (model.model(ids[None]).last_hidden_state[0, -count - 1 : -1] @ head[0] - 1) ** 2

    flat_backward(calls, squared_error)
    objective = functools.partial(value_objective, clip=1e6)
    update = update_for(dataclasses.replace(plain, critic=True), mesh, objective=objective)
    critic = initial_state(load_decoder(folder, mesh), update.state).params
    critic = critic.with_weights({"value_head": critic.named_weights()["value_head"] + head.detach().numpy()})
    batch = batch_of(calls, plain, mesh, lambda targets: targets._replace(value_target=targets.weight))
    expected = torch_gradients(model, plain) | {"value_head": head.grad.numpy()}
    assert_gradients_match(batch_gradient(update, critic, batch)[0], expected)
