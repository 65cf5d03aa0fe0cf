"""Route replay: in the packer, in the gradient, and from the sampler to the trainer."""

import asyncio
import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from hs_jax.core.errors import UserError
from hs_jax.core.settings import LossSettings, OptimizerSettings
from hs_jax.core.trajectory.routes import UNROUTED, pack_routes, unpack_routes
from hs_jax.core.trajectory.tree import token_ids
from hs_jax.learning.model.architecture import Experts, read_architecture
from hs_jax.learning.model.huggingface import load_decoder
from hs_jax.learning.model.sharding import rows_per_batch
from hs_jax.learning.update.batch import grpo_batch
from hs_jax.learning.update.forward import Policy
from hs_jax.learning.update.measures import route_metrics
from hs_jax.learning.update.objective import policy_objective
from hs_jax.learning.update.packing import pack
from hs_jax.learning.update.paths import episode_paths
from hs_jax.learning.update.programs import make_update
from hs_jax.learning.update.rows import RowForm, row_form
from hs_jax.learning.update.step import batch_gradient, with_logprobs
from tests.support.episodes import token_call, token_episode
from tests.support.models import FAMILIES, VALID_IDS, assert_gradients_match, mesh_for, torch_gradients, torch_model
from tests.support.sampling import converse, measured, prompt_of, running

FORM = RowForm(layers=1, experts=Experts(300, 1, renormalise=True))


def with_routes(call, routes):
    return dataclasses.replace(call, tokens=dataclasses.replace(call.tokens, routes=pack_routes(np.asarray(routes))))


def routes_in_a_row(*episodes):
    paths = [path for index, calls in enumerate(episodes) for path in episode_paths(calls, index, 0, {"main": 1})]
    (rows,) = pack(paths, [8], 1, FORM).micro_batches
    return rows.routes.ravel().tolist()


def routed(parent, context, sampled, *experts):
    return with_routes(token_call(parent, context, sampled), np.reshape(experts, (-1, 1, 1)))


@pytest.mark.parametrize(("low", "count", "most_bytes"), [(0, 128, 1.2), (0, 256, 1.4), (UNROUTED, 512, 2.2)])
def test_routes_are_stored_whole_in_little_more_than_a_byte_each(low, count, most_bytes):
    routes = np.random.default_rng(0).integers(low, count, (100, 40, 8))
    np.testing.assert_array_equal(unpack_routes(text := pack_routes(routes)), routes)
    assert len(text) < most_bytes * routes.size


def test_a_shared_token_takes_the_route_of_the_first_path_in_its_row():
    late, early = [routed(None, [1, 2], [4, 4], 20, 21, 22)], [routed(None, [1, 2], [3, 3], 10, 11, 12)]
    assert routes_in_a_row(late, early) == routes_in_a_row(early, late) == [10, 11, 12, 22, *[UNROUTED] * 4]


def test_calls_join_their_routes_and_one_without_any_is_left_to_the_router():
    calls = [routed(None, [1, 2], [3], 10, 11), token_call(0, [4], [5]), routed(1, [6], [7, 8], 297, 298, 299)]
    assert routes_in_a_row(calls) == [10, 11, UNROUTED, UNROUTED, 297, 298, 299, UNROUTED]


@pytest.mark.parametrize("experts", [(1,), (1, 2, 3), (1, 300), (1, -2)])
def test_routes_that_do_not_fit_the_model_or_the_tokens_are_refused(experts):
    with pytest.raises(UserError, match=r"train\.replay_routes"):
        routes_in_a_row([routed(None, [1, 2], [3], *experts)])


def force_routes(model, routes, own, renormalise):
    """Makes transformers' routers take `routes[0]`, and notes in `own` whether they would have."""

    def forced(layer, _module, _inputs, result):
        logits, _, chosen = result
        given = torch.tensor(routes[0][:, layer])
        own.append((chosen.sort().values == given.sort().values).all(-1))
        shares = logits.softmax(-1).gather(1, given)
        return logits, shares / shares.sum(-1, keepdim=True) if renormalise else shares, given

    for number, layer in enumerate(model.model.layers):
        layer.mlp.gate.register_forward_hook(functools.partial(forced, number))


@pytest.mark.parametrize(
    ("kind", "changes", "axes"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, {}),
        pytest.param("qwen3_5_moe", {}, {"expert": 2, "sequence": 2}, marks=pytest.mark.ci),
    ],
)
def test_the_gradient_through_replayed_routes_equals_pytorchs_also_for_the_router(tmp_path, kind, changes, axes):
    folder, random = FAMILIES[kind](tmp_path, **changes), np.random.default_rng(0)
    a, mesh, model, current, own = read_architecture(folder), mesh_for(folder, **axes), torch_model(folder), [None], []
    force_routes(model, current, own, a.experts.renormalise)
    episodes = []
    for seed, advantage in enumerate((-1.0, 1.0)):
        call = token_call(None, prompt_of(60, seed), prompt_of(20, seed + 2), logprobs=[-100] * 20)
        current[0] = random.random((79, a.layers, a.experts.count)).argsort()[..., : a.experts.per_token]
        episodes.append(token_episode([with_routes(call, current[0])], advantage))
        ids = torch.tensor(token_ids([call], 0))
        logits = model(ids[None, :-1]).logits[0, -20:, :VALID_IDS]
        (2 * advantage * torch.nn.functional.cross_entropy(logits, ids[-20:]) / 2).backward()  # The cap of 2 binds.

    loss = LossSettings()
    policy = Policy(mesh, jnp.dtype("float32"), "layers", 1.0, VALID_IDS)
    update = make_update(a, policy, functools.partial(policy_objective, settings=loss), OptimizerSettings())
    batch = grpo_batch(episodes, loss, [256], rows_per_batch(mesh), False, form=row_form(a, replays_routes=True))
    grads, stats = batch_gradient(update, params := load_decoder(folder, mesh), batch)
    assert_gradients_match(grads, torch_gradients(model, a))
    assert route_metrics(stats)["route_mismatch"] == pytest.approx(1 - torch.cat(own).double().mean().item())

    (rows,) = with_logprobs(batch, "reference_logprob", update, params).packed.micro_batches
    plain = torch_model(folder)(ids[None, :-1]).logits[0, -20:, :VALID_IDS].log_softmax(-1)[range(20), ids[-20:]]
    second = (rows.targets.episode == 1) & (rows.targets.weight > 0)
    np.testing.assert_allclose(rows.reference_logprob[second], plain.detach(), atol=1e-4)


@pytest.mark.ci
@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_moe"])
async def test_in_bfloat16_replay_lowers_the_gap_between_sampler_and_trainer(tmp_path, kind):
    folder, dtype = FAMILIES[kind](tmp_path, num_experts=32, num_experts_per_tok=4), jnp.dtype("bfloat16")
    with running(folder, dtype=dtype, routes=True) as engine:
        turns = [(prompt_of(130, seed // 4), seed, [(40, 20), (40, 30), (40, 0)]) for seed in range(16)]
        episodes = await asyncio.gather(*(converse(engine, *turn) for turn in turns))
    without, replayed = (measured(folder, episodes, dtype, replays) for replays in (False, True))
    for name in ("logprob_gap_mean", "logprob_gap_p99", "logprob_gap_max"):
        print(f"{name}: {without[name]:.4f} without replay, {replayed[name]:.4f} with it")
        assert replayed[name] < without[name]
    print(f"route_mismatch: {replayed['route_mismatch']:.4f}")
    assert 0 < replayed["route_mismatch"] < 0.5 and "route_mismatch" not in without
