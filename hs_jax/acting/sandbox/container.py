"""A sandbox that is a Podman or Docker container.

The engine may be in a virtual machine, so nothing but its command line and the container's standard streams is used.
"""

import asyncio
import contextlib
import functools
import hashlib
import os
import platform
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Self

from hs_jax.acting.sandbox.engine import ENGINE_SECONDS, ask_engine, find_image, mount_option, within_our_limits
from hs_jax.acting.sandbox.layout import (
    ENVIRONMENT,
    PORTABLE_SOURCE,
    SHARED_MEMORY_BYTES,
    disk_bytes,
    disks_for,
    memory_bytes,
    parse_mounts,
    program,
    supervisor_arguments,
    thread_limit,
)
from hs_jax.acting.sandbox.spec import PORTABLE_FOLDER, PORTABLE_PYTHON, ROOT_CAPABILITIES
from hs_jax.acting.sandbox.supervised import SupervisedSandbox
from hs_jax.core.errors import SandboxError, UserError
from hs_jax.core.files.text import cache_folder
from hs_jax.core.settings import SandboxSettings

_PODMAN_OPTIONS = (
    "--detach-keys=",  # Otherwise two bytes of a task's file could end the connection.
    "--http-proxy=false",
    "--image-volume=ignore",
    "--read-only-tmpfs=false",
    "--systemd=false",
)


class ContainerSandbox(SupervisedSandbox[subprocess.Popen[bytes]]):
    _start_seconds = ENGINE_SECONDS

    async def __aenter__(self) -> Self:
        self._name = f"hs-jax-{secrets.token_hex(8)}"
        image = self._own_image or await asyncio.to_thread(find_image, self._settings.kind, self._settings.image)
        self._image_id, self.environment = image.id, ENVIRONMENT | image.environment
        if self._machine:
            self._python = await asyncio.to_thread(portable_python, self._settings.kind, self._settings.image)
        return await super().__aenter__()

    def _launch(self, stdin: int, stdout: int, log: IO[bytes]) -> subprocess.Popen[bytes]:
        # In a session of its own the client outlives Ctrl-C and a killed trainer, and so removes its container.
        return subprocess.Popen(self._command(), stdin=stdin, stdout=stdout, stderr=log, start_new_session=True)

    def _wait_for_exit(self, process: subprocess.Popen[bytes]) -> None:
        """A client killed while it starts a container would leave it half made, so it is given time."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            if process.wait(timeout=ENGINE_SECONDS) == 0:
                return
        process.kill()
        process.wait()
        with contextlib.suppress(SandboxError):  # Most often it is gone already.
            ask_engine(self._settings.kind, "rm", "--force", "--volumes", self._name)
        deadline = time.monotonic() + ENGINE_SECONDS
        with contextlib.suppress(SandboxError):  # Docker refuses to remove one that it is still removing by itself.
            while ask_engine(self._settings.kind, "container", "inspect", self._name) and time.monotonic() < deadline:
                time.sleep(0.1)

    def _command(self) -> list[str]:
        settings, machine, podman = self._settings, self._machine, self._settings.kind == "podman"
        disks = [] if machine else disks_for(self.workspace)
        command = [program(settings.kind), "run", "--rm", "--interactive", "--pull=never", f"--name={self._name}"]
        command += _confinement(settings, memory_bytes(settings, disks))
        command += [mount_option(settings.kind, *mount, "readonly") for mount in parse_mounts(settings.mounts)]
        for disk in disks:
            command += [f"--tmpfs={disk}:exec,mode=755,size={disk_bytes(settings)}" + ",notmpcopyup" * podman]
        if machine:
            command += [f"--cap-add={name}" for name in ROOT_CAPABILITIES]
            command += [f"--cpus={min(machine.cpus, os.cpu_count() or 1)}"] if machine.cpus else []
            command += [mount_option(settings.kind, str(self._python), PORTABLE_FOLDER, "readonly")]
        else:
            command += ["--read-only", "--security-opt=no-new-privileges", "--workdir=/"]
        python, *options = PORTABLE_PYTHON if machine else ["python3"]
        arguments = supervisor_arguments(settings, self.workspace, writable_root=bool(machine))
        return [*command, f"--entrypoint={python}", self._image_id, *options, *arguments]


@functools.cache
def portable_python(engine: str, image: str) -> Path:
    """A folder of the cache, made from this process's Python. Where that is not Linux's, it is made from `image`."""
    is_linux = platform.system() == "Linux"
    if not (is_linux or image):
        raise UserError("Tasks with their own images borrow a Linux Python. Set sandbox.image to one that has it.")
    origin = sys.executable + sys.version if is_linux else find_image(engine, image).id
    folder = cache_folder() / "python" / hashlib.sha256((origin + PORTABLE_SOURCE).encode()).hexdigest()[:16]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as unfinished:
            arguments = ["-I", "-S", "-c", PORTABLE_SOURCE]
            if is_linux:
                subprocess.run([sys.executable, *arguments, f"{unfinished}/copy"], check=True)
            else:
                options = ["--rm", "--network=none", "--user=0:0", mount_option(engine, unfinished, "/out")]
                ask_engine(engine, "run", *options, "--entrypoint=python3", origin, *arguments, "/out/copy")
            with contextlib.suppress(OSError):  # Another was quicker.
                Path(unfinished, "copy").rename(folder)
    return folder


def _confinement(settings: SandboxSettings, memory: int) -> list[str]:
    podman, gvisor = settings.kind == "podman", "runsc" in settings.runtime
    options = ["--log-driver=none", "--no-healthcheck", "--init=false", "--sig-proxy=false", "--cap-drop=ALL"]
    options += ["--user=0:0", "--hostname=sandbox", f"--shm-size={SHARED_MEMORY_BYTES}"]
    options += [f"--memory={memory}", f"--memory-swap={memory}"]
    # RLIMIT_NPROC would not bind root, and would count all the containers of any other user together.
    # Under gVisor this would count the runtime's own threads, and the limit on memory covers its processes.
    options += [] if gvisor else [f"--pids-limit={thread_limit(settings)}"]
    options += [] if settings.network else ["--network=none"]
    options += [f"--runtime={settings.runtime}"] if settings.runtime else []
    options += [*_PODMAN_OPTIONS, *within_our_limits()] if podman else []
    if podman and gvisor and not settings.network:
        options += ["--runtime-flag=network=none"]  # gVisor has a network stack, and so a switch, of its own.
    return options
