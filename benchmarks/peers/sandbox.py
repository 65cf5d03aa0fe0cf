"""What a sandbox adds to bare bubblewrap when it starts, and to a bare subprocess for one command."""

import asyncio
import statistics
import subprocess
import time
from typing import Any

from hs_jax.acting.sandbox.factory import make_sandbox
from hs_jax.core.settings import SandboxSettings

_BARE_BUBBLEWRAP = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
_COMMAND = ["bash", "-c", "echo ready"]


def measure(rounds: int) -> dict[str, Any]:
    """Medians. A sandbox has started when it is ready for a command, and bubblewrap when its child says so."""
    times = list(zip(*(asyncio.run(_round()) for _ in range(rounds)), strict=True))
    figures = {}
    for name, ours, bare in (("start", *times[:2]), ("command", *times[2:])):
        added = [1000 * (a - b) for a, b in zip(ours, bare, strict=True)]
        low, median, high = statistics.quantiles(added, n=4)
        figures[name] = {
            "ms": 1000 * statistics.median(ours),
            "bare_ms": 1000 * statistics.median(bare),
            "added_ms": median,
            "spread": [low, high],
        }
    return figures


async def _round() -> tuple[float, float, float, float]:
    start = time.perf_counter()
    async with make_sandbox(SandboxSettings(), "/root/workspace") as sandbox:
        started = time.perf_counter()
        result = await sandbox.run(_COMMAND, seconds=10)
        ran = time.perf_counter()
    assert result.stdout == b"ready\n", result
    return started - start, _until_output([*_BARE_BUBBLEWRAP, "echo", "ready"]), ran - started, _until_exit(_COMMAND)


def _until_output(command: list[str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        return time.perf_counter() - start


def _until_exit(command: list[str]) -> float:
    start = time.perf_counter()
    assert subprocess.check_output(command) == b"ready\n"
    return time.perf_counter() - start
