"""What a run chooses by its machine: its dtype, and what it keeps for the backward pass."""

import bisect
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hs_jax
from hs_jax.core.config import settings_of
from hs_jax.jobs.setup import precision
from hs_jax.jobs.setup.models import locate_model
from hs_jax.jobs.training.memory import cgroup_limits, free_device_bytes, spare_bytes
from hs_jax.jobs.training.updates import make_updates
from hs_jax.learning.kernels.choice import PORTABLE
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.remat import activation_bytes
from hs_jax.learning.update.rows import padding_rows
from hs_jax.workdir.writer import Workdir
from tests.support.models import VALID_IDS, mesh_for, write_model
from tests.support.runs import metrics


def settings_with(changes):
    return settings_of(hs_jax.load_config("base", changes))


def pretend(monkeypatch, words, narrowest=512):
    monkeypatch.setattr(precision, "_cpu_words", lambda: words)
    monkeypatch.setattr(precision, "_NARROWEST_WIDTH", narrowest)


def chosen(model, workdir, changes=None):
    settings = settings_with({"model.path": str(model)} | (changes or {}))
    return precision.with_chosen_dtype(settings, locate_model(settings.model), Workdir(workdir)).model.dtype


def test_auto_is_bfloat16_only_for_a_wide_model_on_a_cpu_that_gains(tiny_model, tmp_path, monkeypatch):
    wide = write_model(tmp_path / "wide", hidden_size=512)
    for cpu, dtype in [
        ("AuthenticAMD avx2", "float32"),
        ("AuthenticAMD avx512f avx512_bf16", "bfloat16"),
        ("GenuineIntel avx512f avx512_bf16", "float32"),
        ("GenuineIntel avx512f avx512_bf16 amx_bf16", "bfloat16"),
    ]:
        pretend(monkeypatch, cpu.split())
        assert chosen(wide, tmp_path / "run") == dtype, cpu
    assert chosen(wide, tmp_path / "run", {"model.dtype": "float32"}) == "float32"
    assert chosen(wide, tmp_path / "run", {"engine.plugin": "mine.py:Engine"}) == "float32"
    assert chosen(tiny_model, tmp_path / "run") == "float32"


@pytest.mark.parametrize("name", ["run", "lora_run", "sft_run"])
def test_the_first_releases_runs_stay_in_float32(tiny_model, tmp_path, monkeypatch, name):
    pretend(monkeypatch, ["amx_bf16"], narrowest=0)
    stored = shutil.copytree(Path(__file__).parents[2] / "release" / "stored_v1" / name, tmp_path / name)
    assert (chosen(tiny_model, stored), chosen(tiny_model, tmp_path / "new")) == ("float32", "bfloat16")


@pytest.mark.ci
def test_a_run_resumes_in_its_own_dtype_on_another_cpu(train, tmp_path, monkeypatch):
    pretend(monkeypatch, ["amx_bf16"], narrowest=0)
    run = train(tmp_path / "run", {"train.steps": 1})
    pretend(monkeypatch, [])
    train(run)
    record = json.loads((run / "config.json").read_text())
    assert (record["dtype"], record["config"]["model"]["dtype"]) == ("bfloat16", "auto")
    # In float32 the gap is below 1e-5.
    assert [1e-4 < row["logprob_gap_max"] < 0.1 for row in metrics(run)] == [True, True]


def kept_bytes(folder, changes, free_bytes, tokens):
    """What the forward scan over the layers hands to the backward one."""
    architecture, mesh = read_architecture(folder), mesh_for(folder)
    update = make_updates(settings_with(changes), architecture, mesh, PORTABLE, VALID_IDS, False, free_bytes)["policy"]
    params = update.state.params
    traced = update.accumulate.trace(params.trained_weights(), params, padding_rows(1, tokens), np.float32(1))
    forward = next(x for x in traced.jaxpr.eqns if x.primitive.name == "scan")
    stacks = [x.aval for x in forward.outvars if x.aval.shape[0] == architecture.layers]
    return sum(x.size * x.dtype.itemsize for x in stacks)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.ci
def test_matmuls_are_kept_for_the_rows_that_leave_room(tiny_model, dtype):
    a, mesh, config = read_architecture(tiny_model), mesh_for(tiny_model), {"model.dtype": dtype}
    kept, at_work = activation_bytes(a, mesh, 1024, jnp.dtype(dtype))
    sizes, settings = range(2**31, 2**32, 2**20), settings_with(config)

    def spare(free):
        return spare_bytes(free, settings, a, mesh, jnp.dtype(dtype))

    enough = sizes[bisect.bisect_left(sizes, kept + at_work, key=spare)]
    inputs = a.layers * a.width * jnp.dtype(dtype).itemsize
    assert kept_bytes(tiny_model, config, enough, 1024) == pytest.approx(kept, rel=0.05)
    assert kept_bytes(tiny_model, config, enough, 2048) == 2048 * inputs
    for change in ({"model.remat": "always"}, {"engine.deterministic": True}):
        assert kept_bytes(tiny_model, config | change, enough, 1024) == 1024 * inputs


def test_a_container_has_no_more_memory_than_its_limits(tmp_path):
    files = {
        "job/memory.max": 7000,
        "job/step/memory.max": "max",
        "memory/memory.limit_in_bytes": 9000,
        "other/memory.max": 1,
    }
    for name, limit in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    assert list(cgroup_limits("4:cpu:/other\n3:memory:/docker/1\n0::/job/step\n", tmp_path)) == [9000, 7000]


def test_simulated_devices_share_the_free_memory():
    import psutil

    assert 0 < free_device_bytes() * jax.local_device_count() < psutil.virtual_memory().total
