import dataclasses
import itertools
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hs_jax.core.files.models import NANO
from hs_jax.core.settings import LoraSettings, OptimizerSettings
from hs_jax.jobs.capacity import workload
from hs_jax.learning.model.architecture import read_architecture, with_lora
from hs_jax.learning.model.huggingface import load_decoder
from hs_jax.learning.model.sharding import rows_per_batch
from hs_jax.learning.model.weights import weight_table
from hs_jax.learning.update.batch import grpo_batch
from hs_jax.learning.update.forward import Policy
from hs_jax.learning.update.measures import SKETCH
from hs_jax.learning.update.programs import make_update
from hs_jax.learning.update.sketch import choose_coordinates, sketch
from hs_jax.learning.update.state import initial_state, zeros_like
from hs_jax.learning.update.step import batch_gradient, policy_step
from tests.learning.update.test_update import GRPO, LOSS, one_call
from tests.support.models import VALID_IDS, mesh_for, write_moe

SHAPES = Path(workload.__file__).with_name("shapes") / "Qwen"


def learner(folder, size, layers=1, **axes):
    mesh, architecture = mesh_for(folder, **axes), read_architecture(folder)
    coordinates = choose_coordinates(architecture, layers, size, seed=0)
    policy = Policy(mesh, jnp.dtype("float32"), "none", 1.0, VALID_IDS)
    update = make_update(architecture, policy, GRPO, OptimizerSettings(), coordinates)
    return update, initial_state(load_decoder(folder, mesh), update.state), coordinates, rows_per_batch(mesh)


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize("model", ["Qwen3-4B-Instruct-2507", "Qwen3-30B-A3B-Instruct-2507", "Qwen3.5-2B"])
@pytest.mark.parametrize("rank", [0, 8])
def test_coordinates_are_distinct_in_the_last_layers_and_in_proportion_to_size(model, rank):
    architecture = with_lora(read_architecture(SHAPES / model), LoraSettings(rank=rank))
    coordinates, table = choose_coordinates(architecture, 4, 65_536, seed=1), weight_table(architecture)
    sizes = {name: math.prod(table[name].shape) for name in coordinates}
    assert sum(points.shape[1] for points in coordinates.values()) == 65_536
    assert all(("lora" in name) == bool(rank) and table[name].stacked for name in coordinates)
    for name, points in coordinates.items():
        assert abs(points.shape[1] - 65_536 * sizes[name] / sum(sizes.values())) < 2
        assert len(set(np.ravel_multi_index(points, table[name].shape))) == points.shape[1]  # It checks the bounds too.
    layers = {table[name].layers[at] for name, points in coordinates.items() for at in points[0]}
    assert layers == set(range(architecture.layers)[-4:])


def test_a_small_model_is_sketched_whole():
    architecture = dataclasses.replace(read_architecture(NANO), width=4, mlp_width=4, head_width=2)
    table = {name: weight for name, weight in weight_table(architecture).items() if weight.stacked}
    grads = {name: np.random.default_rng(0).random(weight.shape, np.float32) for name, weight in table.items()}
    whole = np.concatenate([grad.ravel() for grad in grads.values()])
    np.testing.assert_array_equal(sketch(grads, choose_coordinates(architecture, 4, 65_536, seed=0)), whole)


@pytest.mark.ci
def test_a_steps_sketch_is_the_same_on_1_and_8_devices(tiny_model):
    episodes = [one_call(range(10, 60), range(70, 90), 1.0), one_call(range(10, 60), [3, 9, 8], 0.0)]
    sketches = []
    for axes in ({}, {"data": 2, "fsdp": 2, "tensor": 2}):
        update, state, _, rows = learner(tiny_model, 2000, **axes)
        sketches.append(policy_step(update, state, [grpo_batch(episodes, LOSS, [256], rows, False)])[1][SKETCH])
    assert np.count_nonzero(sketches[0]) == 2000
    assert np.linalg.norm(sketches[1] - sketches[0]) < 1e-5 * np.linalg.norm(sketches[0])


def test_sharded_gradients_are_read_in_place_and_before_clipping(tmp_path):
    update, state, coordinates, _ = learner(write_moe(tmp_path), 300, fsdp=2, tensor=2, expert=2)
    compiled = update.apply.lower(state, zeros_like(state.params.trained_weights())).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    random = np.random.default_rng(0)
    grads = jax.tree.map(lambda x: random.normal(size=x.shape).astype(np.float32), state.adam.mu)
    expected = [grads[name][tuple(point)] for name, points in coordinates.items() for point in points.T]
    np.testing.assert_array_equal(update.apply(state, grads)[1].sketch, expected)


@pytest.mark.ci
def test_cosines_of_sketches_track_those_of_whole_gradients():
    """On the trained nano model, for batches that have from none to nearly all of their groups in common."""
    update, state, coordinates, _ = learner(NANO, 65_536, layers=4)
    random, groups = np.random.default_rng(0), []
    for _ in range(12):
        prompt, replies = random.integers(1000, size=40).tolist(), random.integers(1000, size=(2, 20)).tolist()
        batch = grpo_batch([one_call(prompt, reply, r) for r, reply in enumerate(replies)], LOSS, [256], 1, False)
        for rows in batch.packed.micro_batches:  # Or the importance weight would leave a few tokens all the say.
            rows.targets.rollout_logprob[:] = -100
        groups.append(jax.device_get(batch_gradient(update, state.params, batch)[0]))
    batches = [jax.tree.map(lambda *x: sum(x), *groups[start : start + 6]) for start in range(7)]
    whole = [np.concatenate([grad.ravel() for grad in grads.values()]) for grads in batches]
    small = [np.asarray(sketch(grads, coordinates)) for grads in batches]
    exact, estimated = (np.array([cosine(*pair) for pair in itertools.combinations(x, 2)]) for x in (whole, small))
    error, correlation = np.abs(exact - estimated).max(), np.corrcoef(exact, estimated)[0, 1]
    print(f"cosines from {exact.min():.2f} to {exact.max():.2f}, off by at most {error:.3f}, r = {correlation:.4f}")
    assert np.ptp(exact) > 0.5
    assert error < 0.1
    assert correlation > 0.98
