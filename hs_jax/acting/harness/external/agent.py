"""The harness that starts an agent's own program in the sandbox, and waits for it."""

import dataclasses
import platform
import posixpath
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from hs_jax.acting.harness.external.definition import INSTALL_PATH, Definition, fill_in, load_definition
from hs_jax.acting.harness.external.install import folder_of
from hs_jax.acting.sandbox.files import write_file
from hs_jax.acting.sandbox.layout import ENVIRONMENT
from hs_jax.acting.sandbox.machine import MachineSandbox
from hs_jax.core.errors import AgentCrashError, SandboxError, ToolError, UserError
from hs_jax.core.protocols import Endpoint, Session
from hs_jax.core.settings import SandboxSettings
from hs_jax.core.trajectory.episode import Status
from hs_jax.core.trajectory.messages import Message, ToolCall

# These spare an agent the wait for a network, and under `sandbox.network` keep it from calling out by itself.
_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "METADATA_SERVER_DETECTION": "none",
    "npm_config_offline": "true",
}
_NODE_ARCHITECTURES = {"x86_64": "x64", "aarch64": "arm64"}
_KEPT_OUTPUT = 2000
_MCP_PREFIX = re.compile("^(mcp_+task_+|task_+)")


class Launch(NamedTuple):
    command: list[str]
    stdin: str
    environment: dict[str, str]
    files: dict[str, str]

    def at_home(self, home: str) -> "Launch":
        """Definitions are written for root, and a task may name another user."""
        moved = {path: posixpath.join(home, path[6:]) if path.startswith("/root/") else path for path in self.files}
        command = self.command
        for old, new in moved.items():
            command = [word.replace(old, new) for word in command]
        files = {moved[path]: content for path, content in self.files.items()}
        return self._replace(command=command, files=files, environment={"HOME": home, **self.environment})


@dataclass(frozen=True)
class ExternalHarness:
    name: str
    definition: Definition

    @classmethod
    def named(cls, name: str) -> "ExternalHarness":
        harness = cls(name, load_definition(name))
        for has_tools in (False, True):  # Finds a mistake in a template before any episode does.
            harness.example(has_tools)
        return harness

    def with_mounts(self, settings: SandboxSettings) -> SandboxSettings:
        mounts = [f"{source}:{inside}" for inside, source in self.definition.mounts.items()]
        if self.definition.install.names:
            mounts.append(f"{folder_of(self.definition.install)}:{INSTALL_PATH}")
        return dataclasses.replace(settings, mounts=",".join([settings.mounts, *mounts]))

    def example(self, has_tools: bool = False) -> Launch:
        endpoint = Endpoint(url="http://127.0.0.1:PORT", key="KEY", context_tokens=65_536, max_new_tokens=8192)
        return self._launch("(the task)", "/root/workspace", endpoint, has_tools)

    async def run(self, session: Session) -> Status:
        sandbox = session.sandbox
        launch = self._launch(
            session.prompt, sandbox.workspace, await session.endpoint(), bool(session.tools), len(session.chat.calls)
        )
        if isinstance(sandbox, MachineSandbox):
            launch = launch.at_home(await sandbox.writable_home())
        try:
            for path, content in launch.files.items():
                await write_file(sandbox, path, content.encode())
        except ToolError as error:
            raise SandboxError(f"A file of {self.name} could not be written: {error}") from error
        result = await sandbox.run(launch.command, seconds=None, stdin=launch.stdin.encode(), env=launch.environment)
        output = (result.stdout[-_KEPT_OUTPUT:] + result.stderr[-_KEPT_OUTPUT:]).decode(errors="replace").strip()
        if result.exit_code != 0 or not session.chat.calls:
            raise AgentCrashError(f"{self.name} exited with {result.exit_code}: {output or 'no output'}")
        return Status.COMPLETED

    def with_canonical_calls(self, message: Message) -> Message:
        return dataclasses.replace(message, tool_calls=tuple(map(self._canonical, message.tool_calls)))

    def _canonical(self, call: ToolCall) -> ToolCall:
        """A tool that the definition does not list keeps its name, less the prefix of our MCP server."""
        names, given = self.definition.canonical, call.named_arguments
        if call.name not in names.tools:
            name = _MCP_PREFIX.sub("", call.name)
            return dataclasses.replace(call, canonical_name=name, canonical_arguments=given)
        name, _, action = names.tools[call.name].partition(".")
        arguments = {names.parameters.get(key, key): value for key, value in given.items()}
        arguments |= {"action": action} if action else {}
        return dataclasses.replace(call, canonical_name=name, canonical_arguments=arguments)

    def _launch(self, prompt: str, workspace: str, endpoint: Endpoint, has_tools: bool, calls: int = 0) -> Launch:
        values: dict[str, Any] = dataclasses.asdict(endpoint) | {
            "prompt": prompt,
            "conversation": f"task{calls or ''}",  # Another for each follow-up.
            "workspace": workspace,
            "mcp_url": f"{endpoint.url}/mcp" if has_tools else "",
            "arch": _NODE_ARCHITECTURES.get(platform.machine(), platform.machine()),
        }
        definition = self.definition
        try:
            files = {path: fill_in(text, values) for path, text in definition.files.items()}
            return Launch(
                command=[fill_in(word, values) for word in (*definition.command, *definition.arguments)],
                stdin=fill_in(definition.stdin, values),
                environment={"PATH": f"{INSTALL_PATH}/bin:{ENVIRONMENT['PATH']}", **_OFFLINE}
                | {name: fill_in(text, values) for name, text in definition.environment.items()},
                files={_in_the_sandbox(path): content for path, content in files.items() if content.strip()},
            )
        except Exception as error:  # A template can call any method.
            raise UserError(f"{self.name}: {error}. Templates can use {', '.join(values)}.") from error


def _in_the_sandbox(path: str) -> str:
    return posixpath.join(ENVIRONMENT["HOME"], path[2:]) if path.startswith("~/") else path
