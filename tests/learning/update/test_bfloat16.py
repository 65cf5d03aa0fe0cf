"""In bfloat16 the operands of matmuls are rounded, and the weights' gradients are not."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hs_jax.core.settings import OptimizerSettings
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.huggingface import load_decoder
from hs_jax.learning.model.sharding import rows_per_batch
from hs_jax.learning.update.batch import token_mean_batch
from hs_jax.learning.update.forward import Policy
from hs_jax.learning.update.objective import sft_objective
from hs_jax.learning.update.paths import Path
from hs_jax.learning.update.programs import make_update
from hs_jax.learning.update.rows import blank_targets, padding_rows
from hs_jax.learning.update.step import batch_gradient
from tests.support.models import VALID_IDS, mesh_for, torch_gradients, torch_model, write_model, write_moe

IDS = np.random.default_rng(0).integers(VALID_IDS, size=(4, 201), dtype=np.int32)  # A row of 256 holds one.
EVERY_EXPERT = functools.partial(write_moe, num_experts=4, num_experts_per_tok=4)  # Rounding then changes no route.


def update_for(folder, mesh):
    policy = Policy(mesh, jnp.dtype("bfloat16"), "layers", 1.0, VALID_IDS)
    return make_update(read_architecture(folder), policy, sft_objective, OptimizerSettings())


def gradients(folder, **axes):
    mesh, count = mesh_for(folder, **axes), IDS.shape[1] - 1
    targets = blank_targets(count)._replace(source=np.arange(count, dtype=np.int32), weight=np.ones(count, np.float32))
    paths = [Path(ids[:-1], targets._replace(token=ids[1:])) for ids in IDS]
    batch = token_mean_batch(paths, [256], rows_per_batch(mesh))
    return jax.device_get(batch_gradient(update_for(folder, mesh), load_decoder(folder, mesh), batch)[0])


def pytorch_gradients(folder, autocast):
    import torch

    model, ids = torch_model(folder), torch.tensor(IDS).long()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        logits = model(ids[:, :-1]).logits[..., :VALID_IDS]
    torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), ids[:, 1:].flatten()).backward()
    return torch_gradients(model, read_architecture(folder))


def errors(found, expected):
    return {name: np.linalg.norm(found[name] - x) / np.linalg.norm(x) for name, x in expected.items()}


@pytest.mark.parametrize("write", [write_model, pytest.param(EVERY_EXPERT, marks=pytest.mark.ci)])
def test_gradients_are_as_exact_as_pytorchs_and_are_summed_over_devices_in_float32(tmp_path, write):
    folder = write(tmp_path)
    alone, exact = gradients(folder), pytorch_gradients(folder, autocast=False)
    ours, theirs = errors(alone, exact), errors(pytorch_gradients(folder, autocast=True), exact)
    assert max(ours.values()) < 2 * max(theirs.values()), (ours, theirs)
    # A sum in bfloat16 would differ by 2e-3.
    apart = errors(gradients(folder, fsdp=4), alone)
    assert max(apart.values()) < 2e-4, apart


def test_a_cpu_gets_every_matmul_in_bfloat16(tiny_model):
    """XLA widens the operands of many forms of matmul, which then do not use the CPU's bfloat16 units."""
    update = update_for(tiny_model, mesh_for(tiny_model))
    params = update.state.params
    lowered = update.accumulate.lower(params.trained_weights(), params, padding_rows(1, 1024), np.float32(1))
    text = lowered.compile().as_text()
    dtypes = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", text))
    operands = [dtypes[name] for pair in re.findall(r" dot\((%[\w.-]+), (%[\w.-]+)\)", text) for name in pair]
    assert set(operands) == {"bf16"}
