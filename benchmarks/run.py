"""Runs hs_jax and its peers in turn, on the same machine, weights, dtype and work. docs/performance.md has the results.

python benchmarks/run.py [NAME ...] [--json]

After a check that the two sides agree, they take turns for three rounds. Memory is the whole process's peak. The peer
gets one row for each rollout, fused attention and no recomputation, and keeps its KV cache between turns.

In float32, gradients must agree to 1e-3, and log-probabilities to 1e-2. For `step`, only the tool calls must agree,
and the number of sampled tokens to within 15 in 100.
"""

import argparse
import dataclasses
import functools
import json
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Mapping
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from peers import rates, rollout, sandbox, step, update
from peers.cases import Case, Figures, excuse, run_cases
from peers.duel import OURS, Setup, Side, at_their_fastest, duel, in_a_process
from peers.model import SIZES, write_model
from peers.processor import cpu_name, has_bfloat16_units
from peers.profiling import profile_round

from hs_jax.core.files.models import find_model
from hs_jax.learning.kernels.gpu_memory import ask_for_gpu_memory


class Benchmark(NamedTuple):
    sides: Mapping[str, Side]  # Ours, then the peer.
    difference: Callable[[Any, Any, Setup], float]
    tolerance: Mapping[str, float]  # By dtype.
    work: Callable[[Setup], rates.Work]


# Rounding to bfloat16 grows with depth. With 28 layers of width 1,024 and short rollouts, our worst errors on a CPU
# were 0.08 in a gradient and 0.11 in a log-probability. A wrong attention mask put the gradient off by 1.4.
def _update(shape: update.Shape) -> Benchmark:
    ours, theirs, work = (functools.partial(f, shape) for f in (update.ours, update.pytorch, update.work))
    return Benchmark({OURS: ours, "pytorch": theirs}, update.difference, {"float32": 1e-3, "bfloat16": 0.25}, work)


BENCHMARKS = {
    "update-shared": _update(update.Shape(1536, 256, 3584)),
    "update-long": _update(update.Shape(512, 1536, 12_800)),
    "update-flat": _update(update.Shape(0, 2048, 2048)),
    "update-40k": _update(update.Shape(4096, 18_432, 40_960, rollouts=2, recomputes=True)),
    "rollout": Benchmark(
        {OURS: rollout.ours, "transformers": rollout.pytorch},
        rollout.difference,
        {"float32": 1e-2, "bfloat16": 0.3},
        rollout.work,
    ),
    "step": Benchmark(
        {OURS: step.ours, "trl": step.trl},
        step.difference,
        {"float32": 0.15, "bfloat16": 0.15},
        step.work,
    ),
}
NAMES = [*BENCHMARKS, "sandbox"]
_LARGE_DEVICE_BYTES = 60e9  # PyTorch needs about that much for update-40k at 1.7B weights.


class Bench:
    """What the benchmarks of one command share."""

    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments, self.scratch = arguments, scratch
        self.platform, kind, memory = in_a_process(rates.find_device)
        self.device = cpu_name() if self.platform == "cpu" else kind
        self.size = arguments.size or ("1.7b" if memory > _LARGE_DEVICE_BYTES else "29m")
        self.matmul_gflops: Figures = {}
        self.dtype = arguments.dtype or ("float32" if self.platform == "cpu" else "bfloat16")

    @functools.cached_property
    def model(self) -> Path:
        if self.arguments.model:
            return find_model(self.arguments.model, weights=True)
        return in_a_process(write_model, self.scratch / "model", SIZES[self.size], self.arguments.shrink)

    def setup(self, name: str) -> Setup:
        folder, shrink = Path(tempfile.mkdtemp(dir=self.scratch)), self.arguments.shrink
        model = (
            in_a_process(write_model, folder / "model", SIZES["29m"], shrink, True) if name == "step" else self.model
        )
        apart = self.platform != "cpu" or SIZES[self.size].stored != "float32"
        return Setup(model, folder, self.platform, self.dtype, shrink, apart)

    def terms(self, name: str) -> Figures:
        model = "29m" if name == "step" else self.arguments.model or self.size
        return {"model": model, "dtype": self.dtype, "device": self.device}

    def show_unchecked(self, name: str, ours: Figures) -> None:
        """At once, so that a peer which fails or uses up the time does not cost us our own figures."""
        if self.arguments.json:
            print(json.dumps({"name": name, **self.terms(name), "unchecked": ours}), flush=True)

    def compare(self, name: str) -> Figures:
        if name == "sandbox":
            return sandbox.measure(rounds=100 // self.arguments.shrink)
        benchmark, setup = BENCHMARKS[name], self.setup(name)
        tolerance, keep = benchmark.tolerance[self.dtype], functools.partial(self.show_unchecked, name)
        sides = duel(benchmark.sides, benchmark.difference, tolerance, setup, self.arguments.repeats, keep)
        peer = sides[list(sides)[1]]
        figures = self.terms(name) | {"speedup": peer.get("speedup"), "spread": peer.get("spread"), "sides": sides}
        if not (setup.apart and self.matmul_gflops):  # A shared CPU's change from one benchmark to the next.
            probes = {"jax": rates.jax_matmul_gflops, "pytorch": rates.torch_matmul_gflops}
            self.matmul_gflops = {side: in_a_process(probe, setup) for side, probe in probes.items()}
        figures["matmul_gflops"] = self.matmul_gflops
        if self.platform == "cpu" and not self.arguments.dtype and "seconds" in peer:
            faster = self.in_faster_dtypes(name, sides)
            figures |= faster if "failed" in faster else {"faster_dtypes": faster}
        if failed := [side for side in sides if "failed" in sides[side]]:
            figures["failed"] = f"There is no figure for {', '.join(failed)}."
        work, seconds, peak = benchmark.work(setup), sides[OURS]["seconds"], rates.peak_flops(self.device)
        mfu = work.flops / seconds / peak if peak else None
        return figures | {"tokens_per_second_per_chip": work.tokens / seconds, "mfu": mfu}

    def in_faster_dtypes(self, name: str, in_float32: Mapping[str, Figures]) -> Figures:
        """bfloat16 is tried only on a CPU with units for it. On another, PyTorch would take hours."""
        tried, benchmark = {"float32": in_float32}, BENCHMARKS[name]
        if has_bfloat16_units():
            setup, tolerance = dataclasses.replace(self.setup(name), dtype="bfloat16"), benchmark.tolerance["bfloat16"]
            try:
                tried["bfloat16"] = duel(
                    benchmark.sides, benchmark.difference, tolerance, setup, self.arguments.repeats
                )
            except Exception as error:  # The figures in float32 still hold.
                return excuse(error)
        return at_their_fastest(tried)

    def profile(self, name: str) -> Figures:
        trace = self.arguments.profile / f"{name}.trace.json.gz"
        return self.terms(name) | in_a_process(profile_round, BENCHMARKS[name].sides[OURS], self.setup(name), trace)


def describe(figures: Mapping[str, Any]) -> str:
    name = figures["name"]
    if "failed" in figures and "sides" not in figures:
        return f"{name} failed: {figures['failed']}"
    if "operations" in figures:
        lines = ("  {share:6.1%} {calls:7} x {name}".format(**operation) for operation in figures["operations"])
        return "\n".join(["{name}: busy for {busy:.0%} of {seconds:.2f} s".format(**figures), *lines])
    if name == "sandbox":
        line = "  {0:8}{ms:5.1f} ms, bare {bare_ms:.1f} ms: {added_ms:.1f} ms more ({spread[0]:.1f} to {spread[1]:.1f})"
        return "\n".join([name, *(line.format(part, **figures[part]) for part in ("start", "command"))])
    lines = ["{name}, {model}, {dtype}, on {device}".format(**figures)]
    for side, found in figures["sides"].items():
        if "seconds" not in found:
            lines += [f"  {side:13}{outcome}: {reason}" for outcome, reason in found.items()]
            continue
        rest = "compiled in {compile_seconds:.0f} s" if side == OURS else (
            "speedup {speedup:.2f} ({spread[0]:.2f} to {spread[1]:.2f}), differs by {difference:.1g}"
        )  # fmt: skip
        lines.append(f"  {side:13}{found['seconds']:7.2f} s  {found['peak_gb']:5.2f} GB  {rest.format(**found)}")
        lines += [f"  {warning}" for warning in found.get("warnings", ())]
    if faster := figures.get("faster_dtypes"):
        times = ", ".join("{0} {seconds:.2f} s in {dtype}".format(side, **x) for side, x in faster["sides"].items())
        lines.append(f"  Each in its faster dtype: speedup {faster['speedup']:.2f}, {times}")
    lines += [f"  {figures['failed']}"] if "failed" in figures else []
    matmuls = ", ".join(f"{side} {rate:.0f}" for side, rate in figures["matmul_gflops"].items() if rate)
    mfu = f", MFU {figures['mfu']:.1%}" if figures["mfu"] else ""
    return "\n".join(
        [*lines, f"  {figures['tokens_per_second_per_chip']:.0f} tokens/s{mfu}. Matmul GFLOP/s: {matmuls}"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; default: all but update-40k")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    parser.add_argument("--model", metavar="ID|DIR", help="a dense model in place of the built one, except in step")
    parser.add_argument("--size", choices=SIZES, help="of the built model; default: 1.7b on an 80 GB device, else 29m")
    parser.add_argument("--profile", type=Path, metavar="DIR", help="trace one round of ours into DIR, with no peer")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], help="default: bfloat16, but on a CPU each that it has"
    )
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="timed rounds; default: 3")
    parser.add_argument(
        "--shrink", type=int, default=1, choices=[1, 8, 16], help="above 1, only to check the benchmarks"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"{unknown[0]} is no benchmark. Choose from {', '.join(NAMES)}.")
    if arguments.repeats < 1:
        parser.error("--repeats must be 1 or more.")

    if arguments.profile and (not arguments.names or "sandbox" in arguments.names):
        parser.error("--profile needs the names of benchmarks, other than sandbox.")

    ask_for_gpu_memory()
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error"}
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments, Path(scratch))
        machine = {"device": bench.device, "cores": os.cpu_count(), "python": platform.python_version()}
        machine |= {
            package: version(package) for package in ("jax", "torch", "transformers", "trl") if find_spec(package)
        }
        print(", ".join(f"{key} {value}" for key, value in machine.items()), file=sys.stderr)
        context = {"shrink": arguments.shrink, "machine": machine}
        measure = bench.profile if arguments.profile else bench.compare
        names = arguments.names or [name for name in NAMES if name != "update-40k"]
        cases = (Case({"name": name} | context, functools.partial(measure, name)) for name in names)
        run_cases(cases, json.dumps if arguments.json else describe)


if __name__ == "__main__":
    main()
