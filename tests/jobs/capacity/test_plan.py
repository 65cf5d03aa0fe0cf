import importlib.util
import json
import os
import re
import shlex
from unittest import mock

import jax
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import hs_jax
from hs_jax.cli.main import main
from hs_jax.jobs.capacity import offline, workload
from hs_jax.jobs.capacity.compile import trace_programs
from hs_jax.jobs.capacity.estimate import memory_parts, micro_batch_flops, parameter_count
from hs_jax.jobs.capacity.hardware import CHIPS, Hardware
from hs_jax.jobs.capacity.offline import NoCompilerError, cached_libtpu, has_tpu_compiler
from hs_jax.jobs.training.updates import make_updates
from hs_jax.learning.kernels.choice import PORTABLE
from hs_jax.learning.model.huggingface import load_decoder
from hs_jax.learning.update import forward
from hs_jax.learning.update.state import initial_state
from tests.support.models import mesh_for, torch_model, write_moe
from tests.support.plans import work_of

ATTENTION = {"tree_attention_forward", "tree_attention_dq", "tree_attention_dkv"}


@pytest.fixture(scope="module")
def libtpu():
    if not has_tpu_compiler():
        pytest.skip("libtpu exists only for Linux on x86-64")
    try:
        return importlib.util.find_spec("libtpu") or cached_libtpu()
    except hs_jax.UserError as error:
        pytest.skip(f"NOTHING WAS COMPILED FOR TPUS. {error}")


@pytest.fixture(autouse=True)
def no_gpu_compiler(monkeypatch):
    """So that GPUs get the estimate also where the cuda extra is installed. test_gpu_compiler.py has the rest."""
    monkeypatch.setattr(offline, "has_gpu_compiler", lambda: False)


def plan(capsys, config, topology, *flags):
    assert main(["plan", f"--config={config}", f"--topology={topology}", *flags, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.may_skip
@pytest.mark.ci
def test_a_paper_config_compiles_for_its_slice_with_the_pallas_kernels_and_leaks_nothing(capsys, libtpu):
    before = dict(os.environ)
    report = plan(capsys, "qwen3_4b_grpo", "v5p-32")
    assert (report["fits"], report["method"], report["row_tokens"]) == (True, "compiled", 40_960)
    assert set(report["kernels"]) == ATTENTION
    assert 0.5 < memory_parts(work_of("qwen3_4b_grpo", "v5p-32"))["working"] / report["memory"]["working"] < 2
    assert not [name for name in os.environ.keys() - before.keys() if "TPU" in name]


@pytest.mark.full
def test_experts_adapters_and_every_axis_compile_and_what_overflows_is_told_so(capsys, tmp_path, libtpu):
    shape = {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 256, "max_position_embeddings": 2**18}
    model = f"--config.model.path={write_moe(tmp_path, **shape)}"
    axes = [f"--config.mesh.{axis}=2" for axis in ("expert", "sequence", "tensor")]
    report = plan(capsys, "base", "v6e-8", model, *axes, "--config.lora.rank=8")
    assert report["fits"]
    assert set(report["kernels"]) == ATTENTION | {"gmm", "tgmm"}

    config = json.loads((tmp_path / "config.json").read_text()) | {"num_hidden_layers": 400}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = plan(capsys, "base", "v6e-1", model, "--config.model.remat=none")
    assert not report["fits"]
    assert report["bytes_per_chip"] > report["hbm_bytes"]
    assert "model.remat=always" in report["suggestions"][0]


@pytest.mark.parametrize(
    ("config", "tokens", "expert_kernels"), [("qwen3_4b_grpo", 40_960, False), ("qwen3_30b_a3b_ppo", 65_536, True)]
)
@pytest.mark.ci
def test_the_papers_updates_lower_for_tpus_without_their_compiler(config, tokens, expert_kernels, monkeypatch):
    """On 8 CPU devices, which would choose another dtype and chunk. Lowering checks the kernels, but no memory."""
    monkeypatch.setattr(forward, "_CPU_CHUNK", forward.ACCELERATOR_CHUNK)
    work = work_of(config, "v5p-16", {"model.dtype": "bfloat16"})
    programs = trace_programs(work, jax.devices())
    accumulate, _ = (programs[name][0].lower(lowering_platforms=("tpu",)).as_text() for name in ("accumulate", "apply"))
    kernels = set(re.findall(r'kernel_name = "(\w+)"', accumulate))
    assert (work.row_tokens, kernels >= ATTENTION, kernels > ATTENTION) == (tokens, True, expert_kernels)
    assert f"{tokens}x{tokens}" not in accumulate


def test_without_the_tpu_compiler_a_plan_says_so_and_estimates(capsys):
    with mock.patch("hs_jax.jobs.capacity.run.compile_offline", side_effect=NoCompilerError("Could not install it.")):
        assert main(["plan", "--config=qwen3_4b_grpo", "--topology=v5p-32"]) == 0
    said = capsys.readouterr()
    assert "an ESTIMATE: nothing was compiled" in said.out
    assert "Could not install it." in said.err


def test_the_gpu_compiler_is_shown_no_gpu_and_its_failure_leaves_an_estimate(capsys, monkeypatch):
    monkeypatch.setattr(offline, "has_gpu_compiler", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with mock.patch("subprocess.run", return_value=mock.Mock(returncode=1, stderr=b"No ptxas.")) as run:
        assert main(["plan", "--config=qwen3_4b_grpo", "--topology=b200-8"]) == 0
    said, environment = capsys.readouterr(), run.call_args.kwargs["env"]
    assert (environment["CUDA_VISIBLE_DEVICES"], environment["JAX_PLATFORMS"]) == ("", "cpu")
    assert "an ESTIMATE: nothing was compiled" in said.out
    assert "No ptxas." in said.err


@pytest.mark.parametrize(("config", "billions"), [("qwen3_4b_ppo", 4.0), ("qwen3_30b_a3b_ppo", 30.5)])
def test_the_bundled_shapes_have_the_published_sizes_and_transformers_count(config, billions):
    work = work_of(config, "v5p-64")
    with torch.device("meta"):
        shape = transformers.AutoConfig.from_pretrained(workload._SHAPES / work.settings.model.path)
        model = transformers.AutoModelForCausalLM.from_config(shape)
    assert parameter_count(work.architecture) == model.num_parameters() == pytest.approx(billions * 1e9, abs=0.05e9)


def test_the_flops_are_pytorchs_count(tiny_model):
    work = work_of(
        "base",
        "h100-1",
        {"model.path": str(tiny_model), "rollout.max_prompt_tokens": 128, "rollout.max_response_tokens": 128},
    )
    model, a = torch_model(tiny_model), work.architecture
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 256, dtype=int)).logits.sum().backward()
    masked_half = 6 * a.layers * a.heads * a.head_width * 256**2
    assert micro_batch_flops(work) == pytest.approx(counter.get_total_flops() - masked_half, rel=0.01)


def test_always_recomputing_is_planned_as_the_default_is():
    def working(remat):
        return memory_parts(work_of("qwen3_4b_grpo", "h100-8", {"model.remat": remat}))["working"]

    assert working("always") == working("layers") < working("keep_matmuls")


def test_the_planned_state_is_what_a_device_really_holds(tmp_path):
    overrides = {"loss.algorithm": "ppo", "lora.rank": 4, "mesh.expert": 2, "model.dtype": "float32"}
    work = work_of("base", "h100-8", overrides | {"model.path": str(write_moe(tmp_path))})
    mesh = mesh_for(tmp_path, fsdp=4, expert=2)
    updates = make_updates(work.settings, work.architecture, mesh, PORTABLE, 1000, False)
    states = [initial_state(load_decoder(tmp_path, mesh), update.state) for update in updates.values()]
    parts = memory_parts(work)
    assert sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(states)) == parts["weights"] + parts["optimiser"]


def test_gpus_get_a_labelled_estimate_and_suggestions_that_fit(capsys):
    assert main(["plan", "--config=qwen3_30b_a3b_grpo", "--topology=h100-8"]) == 0
    printed, warned = capsys.readouterr()
    assert "an ESTIMATE: nothing was compiled" in printed
    assert "launch/setup.sh cuda" in warned
    suggestions = printed.split("does NOT fit")[1].splitlines()[1:]
    assert suggestions
    for line in suggestions:
        assert plan(capsys, "qwen3_30b_a3b_grpo", "h100-8", *shlex.split(line.partition("(")[0]))["fits"]


def test_servers_take_a_gpu_machines_chips_but_not_a_slices_and_must_fit_too(capsys):
    report = plan(capsys, "qwen3_4b_ppo", "h100-8")
    assert (report["fits"], report["chips"], "sampler" in report["memory"]) == (True, 4, False)
    assert report["servers"]["method"] == "estimate"
    assert work_of("qwen3_4b_ppo", "v5p-32").trainer_chips == 16
    one_sequence = 40_960 * 36 * 8 * 128 * 2 * 2  # Tokens, layers, KV heads, their width, keys and values, bytes.
    assert report["servers"]["longest_sequences"] == 4 * report["servers"]["kv_cache"] // one_sequence > 0

    assert plan(capsys, "qwen3_30b_a3b_grpo", "h200-64")["fits"]
    report = plan(capsys, "qwen3_30b_a3b_grpo", "h200-64", "--config.sglang.tensor=1", "--config.model.dtype=float32")
    assert (report["fits"], "sglang.tensor" in report["suggestions"][-1]) == (False, True)
    assert "sampler" in plan(capsys, "qwen3_4b_ppo", "h100-8", "--config.sglang.chips=0")["memory"]


def test_a_model_that_states_no_context_length_is_refused_as_in_training(capsys, tmp_path):
    config = json.loads((workload._SHAPES / "Qwen/Qwen3-4B-Instruct-2507/config.json").read_text())
    del config["max_position_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["plan", "--config=qwen3_4b_grpo", "--topology=h100-8", f"--config.model.path={tmp_path}"]) == 2
    assert "lacks 'max_position_embeddings'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--topology=tpu"], "is not known"),
        (["--topology=v5p-24"], "must be one of 8, 16"),
        (["--topology=v5p-32", "--config.mesh.fsdp=32"], "there are 16 device"),
        (["--topology=v5p-32", "--config.train.row_tokens=4096"], "cannot hold a sequence"),
        (["--topology=h100-4"], "leaves the trainer none"),
        (["--topology=v5p-32", "--config.engine.plugin=mine.py:engine"], "sglang.chips=0"),
        (["--topology=h100-2", "--config.sglang.chips=0"], "cannot run on 4 devices"),
        (["--topology=v5p-16", "--config.sglang.chips=0", "--config.engine.tensor=8"], "a host's 4 devices"),
    ],
)
def test_mistakes_are_told_before_anything_compiles(capsys, flags, message):
    assert main(["plan", "--config=qwen3_4b_grpo", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "machines"),
    [  # The VMs of each size, from cloud.google.com/tpu/docs/v5p and /v6e.
        ("v5p", {8: 1, 16: 2, 32: 4, 64: 8, 128: 16, 256: 32, 512: 64, 1024: 128}),
        ("v6e", {1: 1, 4: 1, 8: 1, 16: 4, 32: 8, 64: 16, 128: 32, 256: 64}),
    ],
)
def test_every_slice_has_the_hosts_that_google_lists(family, machines):
    slices = [Hardware(family, size) for size in CHIPS[family].layouts]
    assert {one.size: one.chips / one.chips_on_a_host for one in slices} == machines
