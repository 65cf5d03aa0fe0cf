"""A sandbox in a task's own image. It starts as a container of that image would, and commands run as its user."""

import asyncio
import contextlib
import json
import marshal
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from hs_jax.acting.sandbox.engine import Image
from hs_jax.acting.sandbox.images import prepared
from hs_jax.acting.sandbox.spec import PORTABLE_PYTHON, Machine
from hs_jax.acting.sandbox.supervised import SupervisedSandbox
from hs_jax.core.errors import SandboxError, ToolError
from hs_jax.core.protocols import CommandResult, File, LimitReachedError
from hs_jax.core.settings import SandboxSettings

_STEWARD = Path(__file__).with_name("steward.py").read_text()
_STEWARD_SECONDS = 120.0
_SPARE_HOME = "/tmp/agent-home"
_IDLE = ["sleep", "infinity"]
_ENTRYPOINT_SECONDS = 30.0  # One that has not begun to idle by then is taken to be a server that never will.
_SETTLE_SECONDS = 1.0  # For what it has started in the background.


class Account(NamedTuple):
    ids: Sequence[int]  # The user's, its group's, and those of its other groups.
    home: str


ROOT = Account((0, 0), "/root")


class MachineSandbox:
    def __init__(
        self, settings: SandboxSettings, machine: Machine, make: Callable[[Image], SupervisedSandbox[Any]]
    ) -> None:
        self.workspace, self.user = "", ROOT
        self._settings, self._machine, self._make = settings, machine, make
        self._services: list[int] = []

    async def __aenter__(self) -> Self:
        image = await prepared(self._machine.image, self._settings)
        async with contextlib.AsyncExitStack() as stack:
            inner = self._inner = await stack.enter_async_context(self._make(image))
            self.workspace = inner.workspace
            inner.environment = {**inner.environment, **self._machine.variables}
            try:
                self.user = self._image_user = await self.account(image.user or inner.image_user)
                if image.entrypoint:
                    await self._start_entrypoint(image, stack)
            except (ToolError, LimitReachedError) as error:
                raise SandboxError(f"The task's image did not start: {error}") from error
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        await self._stack.__aexit__(*exception)

    @property
    def home(self) -> str:
        return self._inner.environment.get("HOME", self.user.home)

    async def writable_home(self) -> str:
        """For an agent CLI's own files. Users such as `nobody` have none."""
        result = await self.run(
            ["sh", "-c", '[ -w "$HOME" ] || ! mkdir -p "$0"', _SPARE_HOME], seconds=_STEWARD_SECONDS
        )
        return self.home if result.exit_code == 0 else _SPARE_HOME

    async def run(
        self,
        argv: Sequence[str],
        *,
        seconds: float | None,
        stdin: bytes = b"",
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> CommandResult:
        variables = {"HOME": self.home, **(env or {})}
        return await self._inner.run(argv, seconds=seconds, stdin=stdin, cwd=cwd, env=variables, ids=self.user.ids)

    async def listen(self, port: int) -> socket.socket:
        return await self._inner.listen(port)

    async def stop_processes(self) -> None:
        """But for the task's own services and the agent's servers, which its tests may call."""
        try:
            await self.steward("stop_all_but_servers", self._services)
        except (ToolError, LimitReachedError):
            await self._inner.stop_processes()

    async def keep_services(self) -> None:
        """What runs now is the task's own."""
        self._services = await self.steward("sessions")

    async def account(self, user: str) -> Account:
        """The image's own, if `user` is empty."""
        return Account(*await self.steward("account", user)) if user else self._image_user

    async def place(self, folder: str, files: Sequence[File], owner: Account = ROOT) -> None:
        await self.steward("place", folder, [(f.path, f.content, f.executable) for f in files], list(owner.ids))

    async def steward(self, function: str, *arguments: Any) -> Any:
        """Calls a function of `steward.py`."""
        command, request = [*PORTABLE_PYTHON, "-I", "-S", "-X", "utf8", "-c", _STEWARD], (function, arguments)
        result = await self._inner.run(command, seconds=_STEWARD_SECONDS, stdin=marshal.dumps(request, 4), cwd="/")
        try:
            return json.loads(result.stdout if result.exit_code == 0 else "")
        except ValueError as error:
            reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ToolError(reason or f"{function} ended with {result.exit_code}.") from error

    async def _start_entrypoint(self, image: Image, stack: contextlib.AsyncExitStack) -> None:
        command = [*image.entrypoint, "sh", "-c", " ".join(_IDLE)]
        running = asyncio.create_task(self.run(command, seconds=None, cwd=image.folder))
        running.add_done_callback(lambda done: done.cancelled() or done.exception())  # Any other command tells of it.
        stack.callback(running.cancel)
        deadline = asyncio.get_running_loop().time() + _ENTRYPOINT_SECONDS
        while asyncio.get_running_loop().time() < deadline and not await self.steward("is_running", _IDLE):
            if (await asyncio.wait([running], timeout=0.2))[0]:
                break
        await asyncio.wait([running], timeout=_SETTLE_SECONDS)
        if running.done() and (result := running.result()).exit_code != 0:
            output = (result.stdout + result.stderr).decode(errors="replace").strip()[-1000:]
            raise ToolError(f"its entrypoint exited with {result.exit_code}. {output}")
        await self.keep_services()
