"""What we rely on in a server, with real weights. The same tests run on the stand-ins and on SGLang-JAX itself."""

import asyncio
import contextlib
import math
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hs_jax
from hs_jax.acting.sglang.client import RefusedError, SglangClient
from hs_jax.acting.sglang.exports import Exports
from hs_jax.acting.sglang.replica import Replica
from hs_jax.core.errors import EngineError, UserError
from hs_jax.core.protocols import SampleRequest
from hs_jax.jobs.setup.loading import load_on_host, make_engine
from hs_jax.jobs.setup.models import locate_model
from hs_jax.jobs.training.learner import Learner
from hs_jax.workdir.writer import Workdir
from tests.support.models import VALID_IDS, torch_logits, torch_logprobs, write_model, write_moe
from tests.support.offline import is_offline, run_offline
from tests.support.runs import metrics, short_run, trained_weights, using_devices, weights_in
from tests.support.scripted import settings_with
from tests.support.sglang import KINDS, REAL_PYTHON, ServerProcess
from tests.support.tasks import write_task

TOKEN, PROMPT, GAP = "a secret", tuple(range(300, 340)), 1e-3
END = 1002  # The tiny model's end token, at which a server stops of itself.
CONTEXT = 1032  # Short, because on a CPU each of SGLang-JAX's steps attends over its whole cache.
LIMITS = {"rollout.max_prompt_tokens": 960, "rollout.max_response_tokens": 64, "harnesses.wording": "terse"}


@pytest.mark.sglang
@pytest.mark.parametrize("file", ["test_contract.py", "offline_families.py"])
def test_on_real_sglang_jax(file, tmp_path, bubblewrap):
    if not os.environ.get(REAL_PYTHON):
        pytest.skip(f"set {REAL_PYTHON} to the Python of an environment with SGLang-JAX")
    run_offline(Path(__file__).with_name(file), tmp_path)


@pytest.fixture(
    scope="module", params=["real"] if is_offline() else [pytest.param(k, marks=pytest.mark.ci) for k in KINDS]
)
def kind(request):
    with mock.patch.dict(os.environ, HS_JAX_TOKEN=TOKEN):
        yield request.param


@pytest.fixture(scope="module")
def server(kind, tiny_model):
    with ServerProcess(tiny_model, kind, token=TOKEN, context=CONTEXT) as running:
        yield running.wait_until_up()


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture
def fleet(server, tiny_model, tmp_path):
    with fleet_of(server, tiny_model, tmp_path) as engine:
        engine.publish(weights_of(tiny_model), 0)
        yield engine


@pytest.fixture
def train(server, tiny_model, tmp_path, bubblewrap):
    for number in range(4):
        write_task(tmp_path / "suite" / f"task{number}", f"Write {number}.")

    def run(changes):
        fixed = {"sglang.servers": server.url, "harnesses.train": "base", "optimizer.learning_rate": 3e-3, **LIMITS}
        with using_devices(1):
            config = hs_jax.load_config("base", short_run(tiny_model, tmp_path / "suite", fixed | changes))
            hs_jax.train(config, tmp_path / "run")
        return tmp_path / "run"

    return run


def fleet_of(server, folder, workdir, score=None):
    settings = settings_with({"model.path": str(folder), "sglang.servers": server.url, **LIMITS})
    return contextlib.closing(make_engine(settings, locate_model(settings.model), Workdir(workdir), score))


def weights_of(folder):
    return load_on_host(locate_model(settings_with({"model.path": str(folder)}).model))


def ask(new=8, stop=(), temperature=0.6, seed=0):
    return SampleRequest(PROMPT, new, frozenset([END, *stop]), temperature, seed)


def assert_sampled_from(folder, sample, temperature=0.6):
    np.testing.assert_allclose(sample.logprobs, torch_logprobs(folder, PROMPT, sample.ids, temperature), atol=1e-4)


def assert_on_policy(workdir, steps):
    rows = metrics(workdir)
    print("logprob_gap_max:", [row["logprob_gap_max"] for row in rows])
    assert len(rows) == steps
    assert all(row["logprob_gap_tokens"] > 0 and row["gradient_norm"] > 0 for row in rows)
    assert all(row["logprob_gap_max"] < GAP for row in rows), "the samples are off policy"


async def test_a_long_reply_has_pytorchs_log_probabilities_at_its_temperature(fleet, tiny_model):
    samples = await asyncio.gather(*(fleet.generate(ask(105, seed=seed)) for seed in range(2)))
    assert max(len(sample.ids) for sample in samples) > 50
    assert samples[0].ids != samples[1].ids
    for sample in samples:
        assert_sampled_from(tiny_model, sample)


async def test_health_checks_and_probes_may_share_the_server_with_samples(fleet, server, tiny_model):
    client, one = SglangClient(server.url, TOKEN), {"max_new_tokens": 1, "temperature": 1.0}
    plain = {"input_ids": PROMPT, "sampling_params": one}
    others = [plain, plain | {"return_logprob": True, "logprob_start_len": 0}] * 2
    samples = asyncio.gather(*(fleet.generate(ask(2, seed=seed)) for seed in range(6)))
    await asyncio.gather(*(client.call("/generate", body | {"rid": f"r{n}"}) for n, body in enumerate(others)))
    for sample in await samples:
        assert_sampled_from(tiny_model, sample)


async def test_the_stop_token_is_kept(fleet, tiny_model):
    likeliest = int(torch_logits(tiny_model, PROMPT)[-1, :VALID_IDS].argmax())
    for new in (1, 8):
        assert (await fleet.generate(ask(new, stop=[likeliest], temperature=1e-3))).ids == (likeliest,)


async def test_after_an_update_nothing_is_left_of_the_old_weights(fleet, tiny_model, other_model):
    assert_sampled_from(tiny_model, await fleet.generate(ask()))
    fleet.publish(weights_of(other_model), 7)
    sample = await fleet.generate(ask())
    assert sample.weight_version == 7
    assert_sampled_from(other_model, sample)


async def test_an_update_with_more_requests_in_flight_than_slots(fleet, tiny_model, other_model):
    weights = weights_of(other_model)
    tasks = [asyncio.create_task(fleet.generate(ask(30, seed=seed))) for seed in range(12)]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.to_thread(fleet.publish, weights, 1)
    samples = await asyncio.gather(*tasks)
    assert {sample.weight_version for sample in samples} == {0, 1}
    for sample in samples:
        assert_sampled_from([tiny_model, other_model][sample.weight_version], sample)


async def test_a_spare_row_with_the_top_logit_is_never_sampled(fleet, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "spare")
    tensors = load_file(folder / "model.safetensors")
    head = tensors["model.embed_tokens.weight"]
    head[VALID_IDS] = 20 * head[torch_logits(tiny_model, PROMPT)[-1].argmax()]
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    assert torch_logits(folder, PROMPT)[-1].argmax() == VALID_IDS
    fleet.publish(weights_of(folder), 1)
    assert_sampled_from(folder, await fleet.generate(ask()))


async def test_a_faulty_export_is_refused_and_the_old_weights_serve_on(fleet, server, tiny_model, tmp_path):
    def without_a_tensor(_, out):
        shutil.copytree(tiny_model, out, dirs_exist_ok=True)
        save_file(dict(list(load_file(out / "model.safetensors").items())[:-2]), out / "model.safetensors")

    update = {"model_path": str(Exports(tmp_path, "", without_a_tensor).write(None, "9")), "weight_version": "9"}
    with pytest.raises(RefusedError, match="400"):
        await SglangClient(server.url, TOKEN).call("/update_weights_from_disk", update)
    assert_sampled_from(tiny_model, await fleet.generate(ask()))


async def test_a_request_that_is_too_long_or_lacks_the_token_is_refused(fleet, server):
    with pytest.raises(EngineError, match="context length"):
        await fleet.generate(ask(new=5000))
    for path in ("/generate", "/update_weights_from_disk", "/pause_generation"):
        with pytest.raises(RefusedError, match="401"):
            await SglangClient(server.url, "wrong").call(path, {})


def test_five_steps_stay_on_policy(train, tiny_model):
    workdir = train({"train.steps": 5})
    assert_on_policy(workdir, 5)
    assert not np.array_equal(trained_weights(workdir), weights_in(tiny_model))
    assert not any((workdir / "exports").iterdir())


def test_without_the_sync_that_check_fails(train, monkeypatch):
    """The servers are told of every version, but always given the first weights."""
    first = Learner.policy_for_sampling
    monkeypatch.setattr("hs_jax.jobs.training.monitor.agreement.LARGEST_GAP", math.inf)
    monkeypatch.setattr(Learner, "policy_for_sampling", lambda self, untrained: first(self, untrained=True))
    with pytest.raises(AssertionError, match="off policy"):
        assert_on_policy(train({"train.steps": 5}), 5)


def test_the_probe_stops_a_run_whose_updates_do_not_arrive(train, monkeypatch):
    load, first = Replica._load, {}

    async def load_the_first(self, release):
        if not first:
            first["folder"] = shutil.copytree(release.folder, release.folder.with_name("first"))
        await load(self, type(release)(release.label, first["folder"], None))

    def end_the_wait(warning):
        monkeypatch.setattr("hs_jax.acting.sglang.fleet.time", mock.Mock(monotonic=lambda: math.inf))

    monkeypatch.setattr(Replica, "_load", load_the_first)
    monkeypatch.setattr("hs_jax.jobs.setup.loading.warn", end_the_wait)
    with pytest.raises(EngineError, match="failed the probe"):
        train({"train.steps": 5, "optimizer.learning_rate": 1e-2})


@pytest.mark.full
def test_lora_adapters_reach_the_server_also_after_a_resume(train):
    changes = {"lora.rank": 4, "optimizer.learning_rate": 1e-2}
    train(changes | {"train.steps": 2})
    assert_on_policy(train(changes | {"train.steps": 3, "sglang.seconds": 900.0}), 3)


def test_an_evaluation_samples_on_the_server(server, other_model, tmp_path, bubblewrap):
    write_task(tmp_path / "suite" / "task", "Write 1.")
    changes = {
        "sglang.servers": server.url,
        "eval.tasks": str(tmp_path / "suite"),
        "harnesses.heldout": "base",
        **LIMITS,
    }
    before = server.version()
    hs_jax.evaluate(hs_jax.load_config("base", short_run(other_model, tmp_path / "suite", changes)), tmp_path / "eval")
    assert '"reward": null' not in (tmp_path / "eval" / "results.jsonl").read_text()
    assert server.version() != before


def test_a_server_of_another_shape_is_refused_at_the_start(server, tmp_path):
    wider = write_model(tmp_path / "wider", intermediate_size=64)
    with fleet_of(server, wider, tmp_path) as engine, pytest.raises(UserError, match="the same model"):
        engine.publish(weights_of(wider), 0)


@pytest.mark.full
async def test_a_mixture_of_experts_is_updated(kind, tmp_path):
    first, second = (write_moe(tmp_path / str(seed), seed=seed) for seed in range(2))
    with (
        ServerProcess(first, kind, token=TOKEN, context=CONTEXT) as server,
        fleet_of(server.wait_until_up(), first, tmp_path) as engine,
    ):
        engine.publish(weights_of(second), 1)
        assert_sampled_from(second, await engine.generate(ask()))
