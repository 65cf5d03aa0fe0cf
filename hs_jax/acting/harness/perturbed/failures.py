"""Perturbations of how calls fail. Each leaves a way to finish the task, and none makes the episode wait."""

import contextlib
from dataclasses import dataclass
from random import Random

from hs_jax.acting.harness.perturbed.interface import EDITOR, PYTHON, SHELL
from hs_jax.acting.harness.perturbed.scene import Arguments, Scene
from hs_jax.acting.harness.tools.catalog import WORKSPACE_TOOLS
from hs_jax.acting.sandbox.files import write_file
from hs_jax.core.errors import ToolError
from hs_jax.core.protocols import Sandbox, Tool, ToolResult

TIMED_OUT = "the call timed out. It may or may not have taken effect."
NOT_STARTED = "the call timed out before it started."
DENIED = "permission denied: this tool is not enabled for this session. You may use the others."
DENIED_FOR_NOW = "permission denied: access to this tool was still being set up. You may try again."
BROKEN_OFF = "[incomplete result; all of it is in {path}]"
BROKEN_OFF_FOR_GOOD = "[incomplete result; call again for all of it]"
VAGUE = ("Error: something went wrong.", "Error: the operation failed.", "Error: unable to complete the request.")

_NOTHING_TO_READ = ("[no output]", "[empty file]", "[empty directory]")


@dataclass
class Timeouts:
    scene: Scene

    async def __call__(self, tool: Tool, arguments: Arguments, sandbox: Sandbox) -> ToolResult:
        if not (random := self.scene.strikes("timeouts")):
            return await tool(arguments, sandbox)
        if tool.spec.name not in WORKSPACE_TOOLS:  # There may be no way to see whether a mail was sent.
            raise ToolError(NOT_STARTED)
        if random.random() < 0.5:
            with contextlib.suppress(ToolError):
                await tool(arguments, sandbox)
        raise ToolError(TIMED_OUT)


@dataclass
class Permissions:
    """A tool stays refused only if another can do its work, and the error allows that other one."""

    scene: Scene
    refused: str | None = None

    async def __call__(self, tool: Tool, arguments: Arguments, sandbox: Sandbox) -> ToolResult:
        name = tool.spec.name
        if self.refused is None:
            replaceable = name in WORKSPACE_TOOLS and (self.scene.tools - {name}) & {SHELL, PYTHON}
            self.refused = name if replaceable else ""
            raise ToolError(DENIED if replaceable else DENIED_FOR_NOW)
        if name == self.refused:
            raise ToolError(DENIED)
        return await tool(arguments, sandbox)


@dataclass
class Partial:
    """The whole result goes to a file, since not every call can safely be made twice."""

    scene: Scene

    async def __call__(self, tool: Tool, arguments: Arguments, sandbox: Sandbox) -> ToolResult:
        result = await tool(arguments, sandbox)
        confirms = result.text in _NOTHING_TO_READ or (tool.spec.name == EDITOR and arguments["action"] != "read")
        if result.exit_code or confirms or len(result.text) < 2 or not (random := self.scene.strikes("partial")):
            return result
        start = result.text[: max(int(len(result.text) * random.uniform(0.2, 0.7)), 1)]
        if self.scene.tools.isdisjoint(WORKSPACE_TOOLS):
            return ToolResult(f"{start}\n{BROKEN_OFF_FOR_GOOD}")
        path = f"/tmp/results/{random.getrandbits(24):06x}.txt"
        try:
            await write_file(self.scene.sandbox, path, result.text.encode(errors="replace"))
        except ToolError:
            return result
        return ToolResult(f"{start}\n{BROKEN_OFF.format(path=path)}")


def vague(result: ToolResult, random: Random) -> ToolResult:
    return ToolResult(random.choice(VAGUE), exit_code=1) if result.exit_code else result
