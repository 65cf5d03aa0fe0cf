"""Runs the stages of launch/accelerator.sh, whose --help explains them.

A borrowed machine may be taken back at any time. So a result is stored as soon as it is printed, and each stage has a
time limit and a process of its own, whose crash or hang costs nothing that came before or comes after.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 450  # With the install before it, a stage stays under 8 minutes.
RESULTS, LOG, PACKAGES = "results.jsonl", "log.txt", "packages.txt"
_SHOWN_LOG_LINES = 12


class Stage(NamedTuple):
    arguments: list[str]  # For Python. What it prints as a line of JSON is a result.
    seconds: float = SECONDS
    sandboxed: bool = False


def make_stages(platform: str, size: str | None, out: Path) -> dict[str, Stage]:
    """The most valuable come first."""
    run = ["benchmarks/run.py", "--json", *(["--shrink=16", "--repeats=1"] if platform == "cpu" else [])]
    size = size or ("1.7b" if platform == "cpu" else None)  # A rehearsal takes the path of a large GPU.
    sized = [*run, "--dtype=bfloat16", *([f"--size={size}"] if size else [])]
    return {
        "kernels": Stage(["benchmarks/kernel_errors.py"]),
        "attention": Stage(["benchmarks/attention.py", "--json"]),
        "update": Stage([*sized, "update-long", "update-shared"]),
        "sampling": Stage([*sized, "rollout"]),
        "profile": Stage([*sized, f"--profile={out}", "update-long", "rollout"]),
        "tune": Stage(["benchmarks/tune.py"]),
        "long-row": Stage([*sized, "--repeats=1", "update-40k"]),
        "flat": Stage([*sized, "update-flat"]),
        "tests": Stage(["-m", "pytest", "--tier=full", "--no-skips", "-m", "accelerator"], 3600, sandboxed=True),
        "step": Stage([*run, "step", "sandbox"], 3600, sandboxed=True),
    }


def run_stages(stages: Mapping[str, Stage], out: Path) -> dict[str, str]:
    """Each stage's status. The files in `out` are added to, so that stages can be run a few at a time."""
    statuses = {}
    for name, stage in stages.items():
        started, clock = datetime.now(UTC).isoformat(timespec="seconds"), time.monotonic()
        with (out / LOG).open("a", buffering=1) as log:
            print(f"== {name}, {started}", file=log)
            first_byte = log.tell()
            statuses[name] = status = _run(name, stage, out, log)
        _record({"stage": name, "status": status, "started": started, "seconds": round(time.monotonic() - clock)}, out)
        if status != "passed":
            said = (out / LOG).read_bytes()[first_byte:].decode(errors="replace").splitlines()
            print(*(f"  | {line[:300]}" for line in said[-_SHOWN_LOG_LINES:]), sep="\n", flush=True)
    return statuses


def _run(name: str, stage: Stage, out: Path, log: IO[str]) -> str:
    # The scratch folder is ours, since a stage that is killed would leave gigabytes of weights behind.
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as reader:
        process = subprocess.Popen(
            [sys.executable, "-u", *stage.arguments],
            cwd=ROOT,
            env=os.environ | {"TMPDIR": scratch},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            errors="replace",
            process_group=0,
        )
        try:
            reading = reader.submit(_sort_lines, name, process.stdout, out, log)
            code = process.wait(stage.seconds)
        except subprocess.TimeoutExpired:
            return f"stopped after {stage.seconds:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its children too, which may hold the device.
            process.wait()
        reading.result()
    return "passed" if code == 0 else f"failed with exit status {code}"


def _sort_lines(name: str, lines: Iterable[str], out: Path, log: IO[str]) -> None:
    for line in lines:
        try:
            result = {"stage": name} | json.loads(line)
        except (ValueError, TypeError):
            log.write(line)
        else:
            _record(result, out)


def _record(result: Mapping[str, Any], out: Path) -> None:
    line = json.dumps(result)
    with (out / RESULTS).open("a") as results:
        print(line, file=results)
    print(json.dumps(json.loads(line, parse_float=lambda text: float(f"{float(text):.4g}"))), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="launch/accelerator.sh")
    parser.add_argument("platform", choices=["cuda", "tpu", "cpu"])
    parser.add_argument("names", nargs="*", metavar="STAGE")
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "accelerator", metavar="DIR")
    parser.add_argument("--size", choices=["29m", "1.7b"])
    parser.add_argument("--seconds", type=int, metavar="N")
    parser.add_argument("--offline", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    platform, out = arguments.platform, arguments.out.resolve()
    stages = make_stages(platform, arguments.size, out)
    if unknown := [name for name in arguments.names if name not in stages]:
        parser.error(f"{unknown[0]} is no stage. Choose from {', '.join(stages)}.")
    if arguments.seconds is not None and arguments.seconds < 1:
        parser.error("--seconds must be 1 or more.")
    with_sandbox = platform != "cpu" and not arguments.offline
    names = arguments.names or [name for name, stage in stages.items() if with_sandbox or not stage.sandboxed]

    os.environ["JAX_PLATFORMS"] = "cpu" if platform == "cpu" else f"{platform},cpu"
    # Where JAX sees no NVIDIA device it passes over cuda without a word, and every stage would pass on the CPU.
    if (
        platform != "cpu"
        and subprocess.run([sys.executable, "-c", f"import jax; jax.devices({platform!r})"]).returncode
    ):
        parser.error(f"JAX finds no {platform} device here. To rehearse without one, name cpu.")

    try:
        out.mkdir(parents=True, exist_ok=True)
        with (out / PACKAGES).open("w") as packages:  # The machine's own, in the form that launch/wheels.sh reads.
            subprocess.run([sys.executable, "-E", "-m", "pip", "list", "--format=freeze"], stdout=packages)
    except OSError as error:
        parser.error(f"--out: {error}")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # So that the stage is ended too.

    chosen = {name: stages[name]._replace(seconds=arguments.seconds or stages[name].seconds) for name in names}
    statuses = run_stages(chosen, out)
    print(*(f"{name:10} {status}" for name, status in statuses.items()), f"The results are in {out}.", sep="\n")
    sys.exit(any(status != "passed" for status in statuses.values()))


if __name__ == "__main__":
    main()
