"""What the perturbations of one episode share, and how one comes between a call and its tool."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any

from hs_jax.core.protocols import CommandResult, LimitReachedError, Sandbox, Tool, ToolResult
from hs_jax.core.seeds import derive_seed
from hs_jax.core.trajectory.messages import ToolSpec

CHANCE = 0.25
MAX_STRIKES = 3
_SECONDS = 120

Arguments = Mapping[str, Any]
Script = tuple[str, ...]  # For `sh -c`, with its arguments.
Fault = Callable[[Tool, Arguments, Sandbox], Awaitable[ToolResult]]


@dataclass
class Scene:
    sandbox: Sandbox
    seed: int
    tools: frozenset[str]  # Their plain names.
    workspace: str  # Where the task's files are now.
    untouched: bool = True  # The policy has not worked here under an earlier prompt.
    notices: list[str] = field(default_factory=list)  # Follow the next result, whatever becomes of that.
    undo: list[Script] = field(default_factory=list)  # What must run, last first, before the workspace is graded.
    _chances: Counter[str] = field(default_factory=Counter)
    _strikes: dict[str, list[int]] = field(default_factory=dict)

    def strikes(self, perturbation: str) -> Random | None:
        """The source of this strike's details, or None if the call is spared.

        The first chance always strikes, so that no episode is too short or too lucky to meet the perturbation. Two in a
        row never do, so that trying again works.
        """
        self._chances[perturbation] += 1
        number, earlier = self._chances[perturbation], self._strikes.setdefault(perturbation, [])
        random = Random(derive_seed(self.seed, perturbation, number))
        if earlier and (len(earlier) == MAX_STRIKES or earlier[-1] == number - 1 or random.random() >= CHANCE):
            return None
        earlier.append(number)
        return random

    async def run(self, script: Script) -> CommandResult:
        return await self.sandbox.run(["sh", "-c", script[0], "sh", *script[1:]], seconds=_SECONDS, cwd="/")

    async def undo_last(self) -> None:
        await self.run(self.undo[-1])
        self.undo.pop()  # Only now, so that `restore` takes over if that was interrupted.

    async def restore(self) -> None:
        """Runs to its end even if the episode's time is up meanwhile."""
        if self.undo:
            restoring = asyncio.ensure_future(self._restore())
            try:
                await asyncio.shield(restoring)
            finally:
                await restoring

    async def _restore(self) -> None:
        with contextlib.suppress(LimitReachedError):  # A lost sandbox has nothing left to grade.
            await self.sandbox.stop_processes()  # Which also makes it usable again after a limit.
            while self.undo:
                await self.undo_last()


@dataclass
class Disturbed:
    """A tool behind a fault. Only calls that fit the schema get this far."""

    spec: ToolSpec
    tool: Tool
    fault: Fault

    async def __call__(self, arguments: Arguments, sandbox: Sandbox) -> ToolResult:
        return await self.fault(self.tool, arguments, sandbox)
