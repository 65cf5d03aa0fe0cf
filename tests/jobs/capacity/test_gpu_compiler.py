"""XLA's real GPU compiler, on GPUs that are only described. Nothing here runs on one."""

import json
import math
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from hs_jax.jobs.capacity.estimate import memory_parts, parameter_count
from hs_jax.jobs.capacity.gpus import GPUS
from hs_jax.jobs.capacity.hardware import GIB
from hs_jax.jobs.capacity.hlo import Instruction, host_branches, host_loops, instructions, pallas_kernels
from hs_jax.learning.update.forward import ACCELERATOR_CHUNK
from tests.support.models import write_moe
from tests.support.plans import work_of

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[3]
ATTENTION = {"tree_attention_forward", "tree_attention_dq", "tree_attention_dkv"}
EXPERTS = {"grouped_matmul_forward", "grouped_matmul_dx", "grouped_matmul_dw"}
PLAN = ["-c", "import sys; from hs_jax.cli.main import main; sys.exit(main())", "plan"]
OFFLOAD = {"optimizer.offload": True}
# The topology, the overrides, and a ceiling in GiB on the working memory: for Qwen3, its need without Pallas kernels.
LEARNERS = {
    "qwen3_4b_grpo": ("h100-8", {}, 20.3),
    "qwen3_4b_ppo": ("h100-8", {}, 20.3),
    "qwen3_30b_a3b_grpo": ("h100-20", OFFLOAD | {"mesh.sequence": 2}, 33.8),
    "qwen3_30b_a3b_ppo": ("h100-20", OFFLOAD, 33.8),
    "bandit_six_clis": ("h100-8", {}, 30),
}


class Program(NamedTuple):
    steps: list[Instruction]
    kernels: set[str]
    working: int


@pytest.fixture
def with_cuda(optimised):
    """Runs Python, with the cuda extra and without a GPU, and reads the JSON that it prints."""
    python = Path(os.environ.get("HS_JAX_CUDA_PYTHON") or ROOT / ".venv-cuda/bin/python")
    if not python.exists():
        pytest.skip(f"NOTHING WAS COMPILED FOR GPUS. There is no {python}: run VENV=.venv-cuda launch/setup.sh cuda")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"

    def run(*arguments):
        result = subprocess.run([python, *arguments], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        return json.loads(result.stdout.splitlines()[-1])

    return run


@pytest.fixture
def compiled(with_cuda):
    def programs(part, config, topology, overrides):
        found = with_cuda("-m", "tests.jobs.capacity.compile_for_gpus", part, config, topology, json.dumps(overrides))
        return {name: Program(instructions(text), pallas_kernels(text), size) for name, (text, size) in found.items()}

    return programs


@pytest.fixture
def small_moe(tmp_path):
    shape = {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 256, "max_position_embeddings": 2**18}
    return str(write_moe(tmp_path, **shape))


def summed_weights(program, work):
    """By dtype, how many floats the sums across devices take and give. An array with a token axis is no weight."""
    lengths, counts = {work.row_tokens, work.row_tokens // work.mesh.shape["sequence"]}, {}
    for step in program.steps:
        if re.search(r"^(all-reduce|reduce-scatter)(-start)?$", step.opcode):
            for dtype, sides in re.findall(r"(b?f\d+)\[([\d,]+)\]", step.shape):
                if not lengths & set(shape := list(map(int, sides.split(",")))):
                    counts[dtype] = counts.get(dtype, 0) + step.repeats * math.prod(shape)
    return counts


def sources_of_host_loops(programs):
    return [(name, loop.source) for name, program in programs.items() for loop in host_loops(program.steps)]


@pytest.mark.parametrize(
    ("config", "model"), [(c, model) for c in LEARNERS for model in ("policy", "critic")[: 1 + c.endswith("ppo")]]
)
def test_the_papers_learners_fit_h100s_with_the_kernels_float32_sums_and_no_host_loop(compiled, config, model):
    topology, overrides, ceiling = LEARNERS[config]
    work, programs = work_of(config, topology, overrides), compiled(model, config, topology, overrides)
    accumulate = programs["accumulate"]
    print(f"{config} {model}:", {name: round(program.working / GIB, 2) for name, program in programs.items()})

    assert accumulate.kernels == ATTENTION | (EXPERTS if work.architecture.experts else set())
    assert programs["score"].kernels == {name for name in accumulate.kernels if name.endswith("forward")}
    assert sources_of_host_loops(programs) == []
    # The only branches skip a chunk of logits that is all padding: forward and backward.
    chunks = work.row_tokens // work.mesh.shape["sequence"] // ACCELERATOR_CHUNK if model == "policy" else 0
    assert host_branches(accumulate.steps) <= 2 * chunks
    assert host_branches(programs["score"].steps) <= chunks
    assert host_branches(programs["apply"].steps) == 0

    assert accumulate.working == max(program.working for program in programs.values())
    assert sum(memory_parts(work, accumulate.working).values()) <= work.hardware.chip.hbm_bytes
    assert accumulate.working <= ceiling * GIB
    assert accumulate.working <= memory_parts(work)["working"]
    if model == "policy":
        assert memory_parts(work)["working"] < 1.25 * accumulate.working

    sums = summed_weights(accumulate, work)
    assert sums.keys() == {"f32"}
    assert sums["f32"] >= parameter_count(work.architecture)


@pytest.mark.parametrize(
    ("config", "tokens"), [("qwen3_4b_grpo", 10_240), ("qwen3_30b_a3b_grpo", 16_384), ("bandit_six_clis", 28_672)]
)
def test_the_longest_rows_for_which_the_default_keeps_matmuls_fit_too(compiled, config, tokens):
    topology, overrides, _ = LEARNERS[config]
    lengths = {"rollout.max_prompt_tokens": 2048, "rollout.max_response_tokens": tokens - 2048, "train.row_tokens": 0}
    overrides = overrides | lengths | {"model.remat": "keep_matmuls"}
    work, accumulate = (
        work_of(config, topology, overrides),
        compiled("policy", config, topology, overrides)["accumulate"],
    )
    assert work.row_tokens == tokens
    assert host_loops(accumulate.steps) == []
    assert summed_weights(accumulate, work).keys() == {"f32"}
    assert sum(memory_parts(work, accumulate.working).values()) <= work.hardware.chip.hbm_bytes
    assert memory_parts(work)["working"] == pytest.approx(accumulate.working, rel=0.25)


@pytest.mark.parametrize("config", ["qwen3_4b_grpo", "qwen3_30b_a3b_grpo", "bandit_six_clis"])
def test_the_sampler_reads_its_pages_in_place_and_never_waits_for_the_host(compiled, config):
    overrides = {"sglang.chips": 0}
    work, programs = work_of(config, "h100-4", overrides), compiled("sampler", config, "h100-4", overrides)
    working = max(program.working for program in programs.values())
    print(f"{config}:", {name: round(program.working / 2**20) for name, program in programs.items()})

    layers = [program for name, program in programs.items() if name.startswith("run_layers")]
    kernels = {"paged_attention"} | ({"grouped_matmul_forward"} if work.architecture.experts else set())
    assert layers
    assert [program.kernels for program in layers] == [kernels] * len(layers)
    assert sources_of_host_loops(programs) == []
    assert sum(host_branches(program.steps) for program in programs.values()) == 0

    assert memory_parts(work)["sampler"] + working <= work.hardware.chip.hbm_bytes
    # A copy of the cache would be as large in the smallest step as in any other.
    cache = work.settings.engine.cache_gb * GIB / work.settings.engine_devices
    keys_of_a_layer = cache / len(work.architecture.attention_layers) / 2
    assert min(program.working for program in layers) < keys_of_a_layer / 4


@pytest.mark.parametrize("family", GPUS)
def test_a_plan_compiles_for_each_gpu(with_cuda, small_moe, family):
    flags = [f"--config.model.path={small_moe}", "--config.mesh.sequence=2", "--config.mesh.expert=2", "--json"]
    report = with_cuda(*PLAN, "--config=base", f"--topology={family}-8", *flags)
    assert (report["method"], report["fits"], report["host_loops"]) == ("compiled", True, 0)
    assert set(report["kernels"]) == ATTENTION | EXPERTS


@pytest.mark.parametrize("part", ["policy", "sampler"])
def test_a_deterministic_run_has_no_matmul_to_be_timed_and_no_scatter_whose_threads_race(compiled, small_moe, part):
    def timed_and_racing(deterministic):
        programs = compiled(part, "base", "h100-1", {"model.path": small_moe, "engine.deterministic": deterministic})
        steps = [step for program in programs.values() for step in program.steps]
        racing = any(step.opcode == "scatter" and "unique_indices=true" not in step.arguments for step in steps)
        return any("__triton" in step.arguments and "gemm" in step.name for step in steps), racing

    assert (timed_and_racing(False), timed_and_racing(True)) == ((True, True), (False, False))


def test_the_portable_attention_is_found_to_have_host_loops(with_cuda, small_moe):
    flags = [f"--config.model.path={small_moe}", "--config.model.kernels=portable", "--json"]
    report = with_cuda(*PLAN, "--config=base", "--topology=h100-1", *flags)
    assert (report["method"], report["kernels"]) == ("compiled", [])
    assert report["host_loops"] > 0
