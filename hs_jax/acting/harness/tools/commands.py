"""The bash and code interpreter tools. Their descriptions are in `templates/tools.toml`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hs_jax.acting.harness.tools.schema import STRING, bare_spec
from hs_jax.core.protocols import CommandResult, Sandbox, ToolResult


@dataclass
class Bash:
    seconds: float
    spec = bare_spec("execute_bash", required={"command": STRING})

    async def __call__(self, arguments: Mapping[str, Any], sandbox: Sandbox) -> ToolResult:
        return _report(await sandbox.run(["bash", "-c", arguments["command"]], seconds=self.seconds), self.seconds)


@dataclass
class CodeInterpreter:
    seconds: float
    spec = bare_spec("code_interpreter", required={"code": STRING})

    async def __call__(self, arguments: Mapping[str, Any], sandbox: Sandbox) -> ToolResult:
        # Unbuffered, so that what was printed before a timeout is not lost.
        result = await sandbox.run(["python3", "-u", "-"], seconds=self.seconds, stdin=arguments["code"].encode())
        return _report(result, self.seconds)


def _report(result: CommandResult, seconds: float) -> ToolResult:
    parts = [stream.decode(errors="replace").removesuffix("\n") for stream in (result.stdout, result.stderr)]
    if result.timed_out:
        parts.append(f"[stopped after {seconds:g} seconds]")
    elif result.exit_code != 0:
        parts.append(f"[exit code {result.exit_code}]")
    return ToolResult("\n".join(filter(None, parts)) or "[no output]", result.exit_code)
