import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hs_jax.protocols import LimitReachedError
from hs_jax.sandbox.bubblewrap import BubblewrapSandbox
from hs_jax.sandbox.output import KEPT_BYTES
from hs_jax.settings import SandboxSettings
from hs_jax.trajectory.episode import Status
from tests.support.processes import processes_with, unique_seconds, wait_until

pytestmark = pytest.mark.usefixtures("bubblewrap")
SMALL = SandboxSettings(memory_mb=128, disk_mb=8, processes=16)
HOG = "python3 -c 'import time; x = b\"x\" * (60 << 20); time.sleep(30)'"


def children():
    return {pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()}


async def test_a_timeout_kills_the_command_and_its_background_child(sandbox):
    mark = unique_seconds()
    result = await sandbox.run(["sh", "-c", f"echo before; sleep {mark} & sleep {mark}"], seconds=1)
    assert (result.timed_out, result.stdout) == (True, b"before\n")
    wait_until(lambda: not processes_with(mark))


async def test_a_long_lived_process_runs_until_grading_and_no_longer(sandbox):
    mark = unique_seconds()
    await sandbox.run(["sh", "-c", f"setsid sleep {mark} &"], seconds=30)
    wait_until(lambda: processes_with(mark))
    await sandbox.stop_processes()
    assert not processes_with(mark)


async def test_background_processes_hold_few_of_our_descriptors(sandbox):
    before = len(list(Path("/proc/self/fd").iterdir()))
    for _ in range(40):
        await sandbox.run(["sh", "-c", "sleep 99 &"], seconds=30)
    assert len(list(Path("/proc/self/fd").iterdir())) - before < 24


async def test_endless_output_is_kept_in_bounded_memory(sandbox):
    result = await sandbox.run(["yes"], seconds=60)
    assert (result.clipped, result.timed_out, len(result.stdout)) == (True, False, 2 * KEPT_BYTES)


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("head -c 20M /dev/zero > big", Status.DISK_LIMIT),
        (f"{HOG} & {HOG} & {HOG}", Status.MEMORY_LIMIT),
        ("for i in $(seq 24); do sleep 30 & done; wait", Status.PROCESS_LIMIT),
    ],
)
async def test_a_passed_limit_is_named_and_leaves_the_workspace_fit_for_grading(script, status):
    async with BubblewrapSandbox(SMALL, "/root/workspace") as sandbox:
        with pytest.raises(LimitReachedError) as limit:
            await sandbox.run(["bash", "-c", f"echo kept > answer; {script}"], seconds=30)
        assert limit.value.status is status
        await sandbox.stop_processes()
        assert (await sandbox.run(["sh", "-c", "cp answer copy && cat copy"], seconds=30)).stdout == b"kept\n"


async def test_one_huge_allocation_fails_inside_the_command():
    async with BubblewrapSandbox(SMALL, "/root/workspace") as sandbox:
        assert b"MemoryError" in (await sandbox.run(["python3", "-c", "b'x' * (300 << 20)"], seconds=30)).stderr


@pytest.mark.parametrize("delay", [0, 0.002, 0.01, 0.03, 0.5])
async def test_a_cancel_at_any_moment_leaves_no_process(delay):
    mark, before = unique_seconds(), children()

    async def episode():
        async with BubblewrapSandbox(SMALL, f"/{mark}") as sandbox:
            await sandbox.run(["sleep", mark], seconds=None)

    task = asyncio.create_task(episode())
    await asyncio.sleep(delay)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (processes_with(mark), processes_with(f"/{mark}"), children() - before) == ([], [], set())


def test_a_killed_trainer_takes_its_sandboxes_along(tmp_path):
    program = """
import asyncio, os
from hs_jax.sandbox.bubblewrap import BubblewrapSandbox
from hs_jax.settings import SandboxSettings
async def main():
    async with BubblewrapSandbox(SandboxSettings(), "/w") as sandbox:
        await sandbox.run(["setsid", "-w", "sleep", os.environ["MARK"]], seconds=None)
asyncio.run(main())
"""
    mark = unique_seconds()
    with subprocess.Popen(
        [sys.executable, "-c", program], env=os.environ | {"MARK": mark, "TMPDIR": tmp_path}
    ) as trainer:
        try:
            wait_until(lambda: processes_with(mark))
        finally:
            trainer.kill()
    wait_until(lambda: not processes_with(mark))
    assert not any(tmp_path.iterdir())
