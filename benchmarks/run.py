"""Runs hs_jax and its peers in turn, on the same machine, weights, dtype and work. docs/performance.md explains it.

python benchmarks/run.py [NAME ...] [--json]
"""

import argparse
import functools
import json
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from peers import rates, rollout, sandbox, step, update
from peers.duel import OURS, DisagreementError, Setup, Side, duel, in_a_process
from peers.llama_cpp import llama_cpp
from peers.model import write_model
from peers.tunix_step import tunix

from hs_jax.errors import SandboxError, UserError
from hs_jax.model_files import find_model


class Benchmark(NamedTuple):
    sides: Mapping[str, Side]  # Ours, the peer that `speedup` is about, and any others.
    difference: Callable[[Any, Any, Setup], float]
    tolerance: Mapping[str, float]  # By dtype.
    work: Callable[[Setup], rates.Work]


def _update(*lengths: int) -> Benchmark:
    ours, theirs, work = (
        functools.partial(f, update.Shape(*lengths)) for f in (update.ours, update.pytorch, update.work)
    )
    return Benchmark({OURS: ours, "pytorch": theirs}, update.difference, {"float32": 1e-3, "bfloat16": 0.1}, work)


BENCHMARKS = {
    "update-shared": _update(1536, 256, 3584),
    "update-long": _update(512, 1536, 12_800),
    "update-flat": _update(0, 2048, 2048),
    "rollout": Benchmark(
        {OURS: rollout.ours, "transformers": rollout.pytorch, "llama.cpp": llama_cpp},
        rollout.difference,
        {"float32": 1e-2, "bfloat16": 0.2},
        rollout.work,
    ),
    "step": Benchmark(
        {OURS: step.ours, "trl": step.trl, "tunix": tunix},
        step.difference,
        {"float32": 0.15, "bfloat16": 0.15},
        step.work,
    ),
}
NAMES = [*BENCHMARKS, "sandbox"]


def run(name: str, arguments: argparse.Namespace, device: tuple[str, str]) -> dict[str, Any]:
    if name == "sandbox":
        return sandbox.measure(rounds=100 // arguments.shrink)
    benchmark, dtype = BENCHMARKS[name], arguments.dtype or ("float32" if device[0] == "cpu" else "bfloat16")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model and name != "step":
            model = find_model(arguments.model, weights=True)
        else:
            model = in_a_process(write_model, Path(folder, "model"), arguments.shrink, name == "step")
        setup = Setup(model, Path(folder), device[0], dtype, arguments.shrink)
        sides = duel(benchmark.sides, benchmark.difference, benchmark.tolerance[dtype], setup, arguments.repeats)
        peer = sides[list(sides)[1]]
        figures = {"speedup": peer.get("speedup"), "spread": peer.get("spread"), "dtype": dtype, "sides": sides}
        figures["matmul_gflops"] = {
            "jax": in_a_process(rates.jax_matmul_gflops, setup),
            "pytorch": in_a_process(rates.torch_matmul_gflops, setup),
        }
        work, seconds, peak = benchmark.work(setup), sides[OURS]["seconds"], rates.peak_flops(device[1])
    mfu = work.flops / seconds / peak if peak else None
    return figures | {"tokens_per_second_per_chip": work.tokens / seconds, "mfu": mfu}


def describe(name: str, figures: Mapping[str, Any]) -> str:
    if name == "sandbox":
        line = "  {0:8}{ms:5.1f} ms, bare {bare_ms:.1f} ms: {added_ms:.1f} ms more ({spread[0]:.1f} to {spread[1]:.1f})"
        return "\n".join([name, *(line.format(part, **times) for part, times in figures.items())])
    lines = [f"{name}, {figures['dtype']}"]
    for side, found in figures["sides"].items():
        if "skipped" in found:
            lines.append(f"  {side:13}skipped: {found['skipped']}")
            continue
        rest = "compiled in {compile_seconds:.0f} s" if side == OURS else (
            "speedup {speedup:.2f} ({spread[0]:.2f} to {spread[1]:.2f}), differs by {difference:.1g}"
        )  # fmt: skip
        lines.append(f"  {side:13}{found['seconds']:7.2f} s  {found['peak_gb']:5.2f} GB  {rest.format(**found)}")
    matmuls = ", ".join(f"{side} {rate:.0f}" for side, rate in figures["matmul_gflops"].items() if rate)
    mfu = f", MFU {figures['mfu']:.1%}" if figures["mfu"] else ""
    return "\n".join(
        [*lines, f"  {figures['tokens_per_second_per_chip']:.0f} tokens/s{mfu}. Matmul GFLOP/s: {matmuls}"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; default: all")
    parser.add_argument("--json", action="store_true", help="one line for each benchmark")
    parser.add_argument("--model", metavar="ID|DIR", help="a dense model in place of the built one, except in step")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: float32 on a CPU, else bfloat16")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="timed rounds; default: 3")
    parser.add_argument("--shrink", type=int, default=1, choices=[1, 8], help="8 only checks the benchmarks themselves")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"{unknown[0]} is no benchmark. Choose from {', '.join(NAMES)}.")
    if arguments.repeats < 1:
        parser.error("--repeats must be 1 or more.")

    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}  # The sides share a GPU.
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    device = in_a_process(rates.find_device)
    machine = {"device": device[1], "cores": os.cpu_count(), "python": platform.python_version()}
    machine |= {package: version(package) for package in ("jax", "torch", "transformers", "trl")}
    print(", ".join(f"{key} {value}" for key, value in machine.items()), file=sys.stderr)
    for name in arguments.names or NAMES:
        try:
            figures = run(name, arguments, device)
        except (DisagreementError, SandboxError, UserError) as error:
            sys.exit(f"{name}: {error}")
        print(
            json.dumps({"name": name, **figures, "machine": machine}) if arguments.json else describe(name, figures),
            flush=True,
        )


if __name__ == "__main__":
    main()
