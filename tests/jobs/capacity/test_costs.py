"""How a plan counts chips, checkpoints and hours."""

import itertools
import re
import shlex
from unittest import mock

import jax
import numpy as np
import pytest

import hs_jax
from hs_jax.cli.main import main, split_overrides
from hs_jax.core.config import settings_of
from hs_jax.core.files.models import NANO
from hs_jax.jobs.capacity import run
from hs_jax.jobs.capacity.estimate import parameter_count
from hs_jax.jobs.capacity.hardware import parse_topology
from hs_jax.jobs.capacity.hours import Assumptions, hours_plan, step_seconds
from hs_jax.jobs.capacity.offline import NoCompilerError
from hs_jax.jobs.capacity.storage import checkpoint_plan
from hs_jax.jobs.setup.checkpoints import Checkpoints
from hs_jax.jobs.training.updates import make_updates
from hs_jax.learning.kernels.choice import PORTABLE
from tests.support.models import mesh_for
from tests.support.plans import work_of


@pytest.fixture(autouse=True)
def no_compiler():
    with mock.patch.object(run, "compile_offline", side_effect=NoCompilerError("None here.")):
        yield


def plan(config, topology, overrides=None):
    return run.plan(settings_of(hs_jax.load_config(config, overrides)), parse_topology(topology))


def chips_named(name):
    """As one would read a bill. A v5p's name counts cores, two to a chip."""
    parts = re.findall(r"(?:(\d+)x)?(\w+)-(\d+)", name)
    return sum(int(count or 1) * int(size) // (2 if family == "v5p" else 1) for count, family, size in parts)


@pytest.mark.parametrize(
    ("topology", "servers", "name", "trainer", "idle"),
    [
        ("h100-8", 4, "h100-8", 4, 0),
        ("h100-16", 4, "h100-16", 8, 4),
        ("h100-16", 12, "h100-16", 4, 0),
        ("h100-16", 0, "h100-16", 16, 0),
        ("h100-64", 4, "h100-64", 32, 28),
        ("h100-20", 4, "h100-20", 16, 0),
        ("v5p-32", 0, "v5p-32", 16, 0),
        ("v5p-32", 4, "v5p-32+v5p-8", 16, 0),
        ("v6e-16+2xv6e-4", 8, "v6e-16+2xv6e-4", 16, 0),
    ],
)
def test_a_name_counts_every_chip(topology, servers, name, trainer, idle):
    report = plan("qwen3_4b_grpo", topology, {"sglang.chips": servers})
    assert (report["hardware"], report["chips"], report["idle_chips"]) == (name, trainer, idle)
    assert report["total_chips"] == chips_named(name) == trainer + servers + idle
    assert report["topology"] == topology.partition("+")[0]
    first = run.describe(report).splitlines()[0]
    assert f"{name}: {chips_named(name)} chips in all" in first and ("IDLE" in first) == bool(idle)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--topology=v5p-32+2xv5p-8"], "Write --topology=v5p-32+v5p-8."),
        (["--topology=h100-16+h100-4"], "Write --topology=h100-16."),
        (["--topology=h100-0"], "from 1 to 512"),
        (["--topology=h100-16", "--config.mesh.fsdp=16"], "Of h100-16, 8 chips train"),
    ],
)
def test_a_name_that_does_not_go_with_the_config_is_refused(capsys, flags, message):
    assert main(["plan", "--config=qwen3_4b_grpo", *flags]) == 2
    assert message in capsys.readouterr().err


SERVERS = [{}, {"sglang.chips": 0}, {"sglang.chips": 4, "sglang.tensor": 1, "model.dtype": "float32"}]
ODD_SERVERS = [{"sglang.chips": chips, "sglang.tensor": 1} for chips in (1, 3, 12)]


@pytest.mark.parametrize(
    ("topologies", "shares"),
    [
        (["h100-8", "h100-16", "v5p-8"], SERVERS[:1]),
        pytest.param(["h100-8", "v5p-8"], SERVERS[1:] + ODD_SERVERS[:2], marks=pytest.mark.ci),
        pytest.param(["a100-16", "h200-16", "b200-24", "h100-64"], SERVERS + ODD_SERVERS, marks=pytest.mark.full),
        pytest.param(["v6e-4", "v6e-16", "v5p-16", "v5p-64"], SERVERS + ODD_SERVERS, marks=pytest.mark.full),
    ],
)
def test_each_suggestion_fits_and_uses_just_what_its_name_says(topologies, shares):
    tried = 0
    for config, topology, share in itertools.product(["qwen3_4b_ppo", "qwen3_30b_a3b_grpo"], topologies, shares):
        first = plan(config, topology, share)
        for line in first["suggestions"]:
            words, overrides = split_overrides(shlex.split(line.partition("(")[0]))
            name = words[0].removeprefix("--topology=") if words else first["hardware"]
            report = plan(config, name, share | overrides)
            used = report["chips"] + (report["servers"] or {"chips": 0})["chips"]
            assert (report["fits"], report["hardware"], used) == (True, name, chips_named(name)), (topology, line)
            tried += 1
    assert tried > 5


def random_like(state):
    """Orbax compresses, so zeros would take no room."""
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: jax.device_put(random.normal(size=x.shape).astype(x.dtype), x.sharding), state)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        pytest.param({"lora.rank": 4, "model.dtype": "bfloat16"}, marks=pytest.mark.ci),
        pytest.param({"loss.algorithm": "ppo"}, marks=pytest.mark.ci),
        pytest.param({"loss.algorithm": "ppo", "lora.rank": 4}, marks=pytest.mark.ci),
    ],
)
def test_the_size_of_a_checkpoint_is_that_of_a_real_one(tmp_path, overrides):
    work = work_of("quickstart", "h100-1", {"model.dtype": "float32"} | overrides)
    mesh = mesh_for(NANO, fsdp=1)
    updates = make_updates(work.settings, work.architecture, mesh, PORTABLE, 100, False)
    checkpoints = Checkpoints(tmp_path, work.settings.checkpoint)
    checkpoints.save(1, {role: random_like(update.state) for role, update in updates.items()}, {})
    checkpoints.close()
    real = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert (0.75 if "bfloat16" in overrides.values() else 0.9) < real / checkpoint_plan(work)["bytes"] < 1


@pytest.mark.parametrize(
    ("steps", "every", "keep", "keep_every", "kept"),
    [(300, 10, 3, 0, 3), (15, 10, 3, 0, 2), (300, 10, 3, 100, 5), (95, 10, 1, 25, 2)],
)
def test_the_kept_checkpoints_are_counted(steps, every, keep, keep_every, kept):
    rules = {"checkpoint.every": every, "checkpoint.keep": keep, "checkpoint.keep_every": keep_every}
    found = checkpoint_plan(work_of("quickstart", "h100-1", rules | {"train.steps": steps}))
    assert (found["kept"], found["kept_bytes"]) == (kept, kept * found["bytes"])


def test_the_best_checkpoint_is_one_more():
    assert (
        checkpoint_plan(work_of("quickstart", "h100-1", {"train.steps": 300, "checkpoint.best": "reward"}))["kept"] == 4
    )


def test_a_step_takes_what_a_calculation_by_hand_gives():
    work = work_of("qwen3_4b_grpo", "h100-8")
    weights, layers_by_width, cache = parameter_count(work.architecture), 36 * 32 * 128, 36 * 8 * 128 * 2 * 2
    flops = 128 * 9000 * 6 * (weights + layers_by_width * 9000)
    update, prompts = flops / (4 * 989e12 * 0.5), flops / 3 * (2 / 3) / (4 * 989e12 * 0.5)
    sampling = 3000 * (2 * weights * 2 + 128 * cache * 4500) / (4 * 3.352e12 * 0.25)  # Twice 64 episodes at once.
    assumed = Assumptions(9000, 3000, 0.5, 0.25, 10)
    assert step_seconds(work, assumed) == pytest.approx(update + prompts + sampling + 2 * 10, rel=1e-3)
    overlapped = work_of("qwen3_4b_grpo", "h100-8", {"train.staleness": 1})
    assert step_seconds(overlapped, assumed) == pytest.approx(prompts + sampling + 2 * 10, rel=1e-3)


@pytest.mark.parametrize(
    "more",
    [{"train.steps": 600}, {"loss.algorithm": "ppo"}, {"train.epochs": 2}, {"engine.cache_gb": 4.0}],
)
def test_more_work_or_less_room_takes_longer(more):
    less, more = (hours_plan(work_of("qwen3_4b_grpo", "h100-8", {"sglang.chips": 0} | x)) for x in ({}, more))
    assert less["low"] < more["low"] < more["high"] > less["high"]


def test_chip_hours_count_every_chip_and_are_called_an_estimate_with_their_assumptions():
    report = plan("qwen3_4b_grpo", "v5p-32")
    hours, text = report["chip_hours"], run.describe(report)
    assert [hours["low"], hours["high"]] == [20 * x for x in hours["hours"]]
    said = ["ESTIMATE, not measured on any hardware", "8,192 to 24,576 tokens per episode", "5 to 60 seconds"]
    said += ["40% to 20% of the peak", "70% to 35% of the memory's", "45.0 GiB each, and 134.9 GiB for the 3 kept"]
    assert [words for words in said if words not in text] == []
