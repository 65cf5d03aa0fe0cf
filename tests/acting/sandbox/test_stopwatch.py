import asyncio
import contextlib

import pytest

from hs_jax.acting.sandbox.lazy import LazySandbox
from hs_jax.acting.sandbox.stopwatch import Stopwatch


class Sleepy:
    async def run(self, argv):
        await asyncio.sleep(float(argv[0]))


@contextlib.asynccontextmanager
async def slow_to_start(workspace):
    await asyncio.sleep(0.6)
    yield Sleepy()


async def test_no_limit_counts_the_start_of_a_sandbox_and_each_counts_its_work():
    async def tool(seconds):
        async with Stopwatch(0.4).running():
            await sandbox.run([seconds])

    async with LazySandbox(slow_to_start) as sandbox:
        async with Stopwatch(0.4).running():
            await asyncio.gather(tool("0"), tool("0"))
        with pytest.raises(TimeoutError):
            await tool("60")
