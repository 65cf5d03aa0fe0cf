"""Times the sides of a benchmark in turn, each in a process of its own, after checking that they agree.

A side is a generator. It sets up, does the work once and yields what it computed. After that it does the
work once more for each `next`, and only that is timed.
"""

import contextlib
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peers.cases import Figures, UnavailableError, excuse

OURS = "hs_jax"


@dataclass(frozen=True)
class Setup:
    model: Path
    scratch: Path
    platform: str  # cpu, gpu or tpu
    dtype: str
    shrink: int = 1  # Divides every length, for a quick check of the benchmark itself.
    apart: bool = False  # A side ends before the next starts, where two would not fit in memory.


Side = Callable[[Setup], Iterator[Any]]


class DisagreementError(Exception):
    """The sides did not compute the same thing, so their times mean nothing."""


def duel(
    sides: Mapping[str, Side],
    difference: Callable[[Any, Any, Setup], float],
    tolerance: float,
    setup: Setup,
    repeats: int,
    on_ours: Callable[[Figures], None] = lambda _: None,
) -> dict[str, Any]:
    """The figures of each side. A peer's `speedup` is the median of its time over ours, round by round.

    A peer that fails in its warm-up has the reason for its figures. Where the sides run apart, `on_ours` gets our
    figures before any peer starts, and so before they are checked.
    """
    figures: dict[str, Figures] = {}
    results, times = {}, {}
    for together in [[name] for name in sides] if setup.apart else [list(sides)]:
        with contextlib.ExitStack() as stack:
            workers = {}
            for name in together:
                worker = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                try:
                    results[name], figures[name] = worker.submit(_warm_up, sides[name], setup, name == OURS).result()
                    workers[name] = worker
                except Exception as error:
                    if name == OURS:
                        raise
                    figures[name] = excuse(error)
            for name in workers.keys() - {OURS}:
                figures[name]["difference"] = found = difference(results[OURS], results[name], setup)
                if not found <= tolerance:
                    raise DisagreementError(
                        f"{name} differs from {OURS} by {found:.2g}; the tolerance is {tolerance:g}."
                    )
            rounds = [[worker.submit(_time_once).result() for worker in workers.values()] for _ in range(repeats)]
            times |= dict(zip(workers, zip(*rounds, strict=True), strict=True))
            for name, worker in workers.items():
                figures[name] |= {"seconds": statistics.median(times[name])}
                figures[name] |= worker.submit(_finish, name == OURS).result()
        if setup.apart and together == [OURS]:
            on_ours(figures[OURS])
    for name, seconds in times.items():
        if name != OURS:
            ratios = [theirs / ours for theirs, ours in zip(seconds, times[OURS], strict=True)]
            figures[name] |= {"speedup": statistics.median(ratios), "spread": [min(ratios), max(ratios)]}
    return figures


def at_their_fastest(duels: Mapping[str, Mapping[str, Figures]]) -> Figures:
    """From duels of ours and one peer, by dtype: each side's faster dtype, and the speedup between those."""
    sides: dict[str, Figures] = {}
    for dtype, figures in duels.items():
        for name, found in figures.items():
            if "seconds" not in found:
                return {"failed": f"{name} has no figure in {dtype}: {found}"}
            if name not in sides or found["seconds"] < sides[name]["seconds"]:
                sides[name] = {"dtype": dtype, "seconds": found["seconds"], "peak_gb": found["peak_gb"]}
    ours, peer = sides.values()
    return {"speedup": peer["seconds"] / ours["seconds"], "sides": sides}


def in_a_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """This process never touches a device, so that the sides can have it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return worker.submit(function, *arguments).result()


def torch_device(platform: str) -> str:
    import torch

    if platform == "tpu" or (platform == "gpu" and not torch.cuda.is_available()):
        raise UnavailableError(f"This build of PyTorch cannot use the {platform.upper()}.")
    return "cuda" if platform == "gpu" else "cpu"


# The rest runs in a side's process.

_work: Iterator[Any]
_compile_seconds: list[float] = []
notes: Figures = {}  # What a side wants shown with its figures.


def _warm_up(side: Side, setup: Setup, uses_jax: bool) -> tuple[Any, dict[str, float]]:
    global _work
    if uses_jax:
        import jax

        jax.monitoring.register_event_duration_secs_listener(_note_compilation)
    _work = side(setup)
    result = next(_work)
    compile_seconds = sum(_compile_seconds)
    _compile_seconds.clear()
    return result, {"compile_seconds": compile_seconds}


def _note_compilation(event: str, seconds: float, **_: Any) -> None:
    if event.endswith(("/backend_compile_duration", "/jaxpr_to_mlir_module_duration")):
        _compile_seconds.append(seconds)


def _time_once() -> float:
    start = time.perf_counter()
    next(_work)
    return time.perf_counter() - start


def _finish(uses_jax: bool) -> dict[str, float]:
    _work.close()
    return {"peak_gb": _peak_bytes(uses_jax) / 1e9, "late_compile_seconds": sum(_compile_seconds)} | notes


def _peak_bytes(uses_jax: bool) -> int:
    """Of the accelerator if one was used. Else of the whole process, with its imports and its compiler."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if uses_jax and (stats := sys.modules["jax"].local_devices()[0].memory_stats()):
        return stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
