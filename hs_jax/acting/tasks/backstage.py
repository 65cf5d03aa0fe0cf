"""What one episode's tools and grader can use out of the agent's reach: the judge, a browser, and a second sandbox."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import site
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hs_jax.acting.browser.devtools import DevTools, chromium
from hs_jax.acting.sandbox.factory import make_sandbox
from hs_jax.acting.tasks.judge import Judge, Question, Verdict
from hs_jax.core.errors import JudgeError, JudgeRefusalError, ToolError
from hs_jax.core.protocols import CommandResult, Sandbox
from hs_jax.core.settings import SandboxSettings

IMAGE_PACKAGES = "/opt/suites"  # Where sandboxes/Containerfile puts them.


@functools.cache
def program(name: str) -> str:
    """The source of one of `programs/`, for `python -c`."""
    return (Path(__file__).parent / "programs" / f"{name}.py").read_text()


@dataclass(frozen=True)
class Workshop:
    """A sandbox without a network, whose Python has the packages of the extra `suites`."""

    sandbox: Sandbox
    python: str
    variables: Mapping[str, str]

    async def run(self, source: str, *arguments: str, seconds: float, stdin: bytes = b"") -> CommandResult:
        # From /, so that no file in the workspace can shadow a module.
        command = [self.python, "-c", source, *arguments]
        return await self.sandbox.run(command, seconds=seconds, stdin=stdin, cwd="/", env=self.variables)

    async def has(self, modules: Sequence[str]) -> bool:
        return (await self.run(f"import {', '.join(modules)}", seconds=60)).exit_code == 0


class Backstage(contextlib.AsyncExitStack):
    """Leaving it destroys the sandboxes that it opened."""

    def __init__(self, sandbox: SandboxSettings, judge: Judge | None = None) -> None:
        super().__init__()
        self._sandbox, self._judge = sandbox, judge

    async def ask(self, *questions: Question) -> list[Verdict]:
        if not (judge := self._judge):
            raise JudgeError("The task needs a judge. Set judge.url and judge.model.")
        # All run to their end, so that after a failure the cache holds the others.
        outcomes = await asyncio.gather(*map(judge.ask, questions), return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, JudgeRefusalError):  # Scored as a grader that the work broke.
                raise ToolError(str(outcome)) from outcome
            if isinstance(outcome, BaseException):
                raise outcome
        return [outcome for outcome in outcomes if isinstance(outcome, dict)]

    async def open_sandbox(self, workspace: str) -> Sandbox:
        """A new one like the agent's, ready for grading."""
        sandbox = await self.enter_async_context(make_sandbox(self._sandbox, workspace))
        await sandbox.stop_processes()  # Which frees the room that is held back for a grader.
        return sandbox

    async def open_workshop(self, mounts: Sequence[str] = ()) -> Workshop:
        """bubblewrap lends it this process's own Python. In a container the image has to bring the packages."""
        given = self._sandbox
        lends = given.kind == "bubblewrap" and not given.plugin
        python, lent, variables = _own_python() if lends else ("python3", [], {"PYTHONPATH": IMAGE_PACKAGES})
        return Workshop(await self._open_closed("" if lends else given.image, [*lent, *mounts]), python, variables)

    async def open_browser(self) -> DevTools:
        return await self.enter_async_context(chromium(await self._open_closed(self._sandbox.image, ())))

    async def _open_closed(self, image: str, mounts: Sequence[str]) -> Sandbox:
        """Without a network, and with at least the usual room."""
        given, least = self._sandbox, SandboxSettings()
        settings = dataclasses.replace(
            given,
            image=image,
            network=False,
            mounts=",".join(mounts),
            memory_mb=max(given.memory_mb, least.memory_mb),
            disk_mb=max(given.disk_mb, least.disk_mb),
            processes=max(given.processes, least.processes),
        )
        return await self.enter_async_context(make_sandbox(settings, "/root/workspace"))


def _own_python() -> tuple[str, list[str], dict[str, str]]:
    """Its path, the mounts that it needs, and its variables."""
    home = Path(sys.base_prefix).resolve()
    folders = [*[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE), *site.getsitepackages()]
    packages = {f"/opt/packages/{i}": folder for i, folder in enumerate(folders) if Path(folder).is_dir()}
    mounts = [f"{folder}:{inside}" for inside, folder in packages.items()]
    mounts += [] if home.is_relative_to("/usr") else [f"{home}:{home}"]
    python = Path(os.path.realpath(sys.executable))
    if not python.is_relative_to(home):  # A virtual environment with copies, not links.
        python = home / "bin" / f"python3.{sys.version_info.minor}"
    # A Python that was built with a shared library may name it by a path that is not mounted.
    return str(python), mounts, {"PYTHONPATH": ":".join(packages), "LD_LIBRARY_PATH": str(home / "lib")}
