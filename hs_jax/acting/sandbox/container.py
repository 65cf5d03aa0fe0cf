"""A sandbox that is a Podman or Docker container.

The engine may be in a virtual machine, so nothing but its command line and the container's standard streams is used.
"""

import asyncio
import contextlib
import functools
import json
import platform
import resource
import secrets
import subprocess
import time
from typing import IO, NamedTuple, Self

from hs_jax.acting.sandbox.layout import (
    ENVIRONMENT,
    SHARED_MEMORY_BYTES,
    disk_bytes,
    disks_for,
    parse_mounts,
    program,
    supervisor_arguments,
    thread_limit,
)
from hs_jax.acting.sandbox.supervised import SupervisedSandbox
from hs_jax.core.errors import SandboxError, UserError
from hs_jax.core.settings import SandboxSettings

_ENGINE_SECONDS = 300  # An engine starts and removes containers nearly one at a time.
_HEADROOM_BYTES = 256 << 20  # For the supervisor and the runtime, and so that the poll names a limit first.
_MAX_ULIMIT = 32_768  # Podman lowers its own limit on processes to kernel.pid_max, which is often this.
_PODMAN_OPTIONS = (
    "--detach-keys=",  # Otherwise two bytes of a task's file could end the connection.
    "--http-proxy=false",
    "--image-volume=ignore",
    "--read-only-tmpfs=false",
    "--systemd=false",
)


class Image(NamedTuple):
    id: str
    environment: dict[str, str]


class ContainerSandbox(SupervisedSandbox):
    _start_seconds = _ENGINE_SECONDS

    async def __aenter__(self) -> Self:
        self._name = f"hs-jax-{secrets.token_hex(8)}"
        self._image = await asyncio.to_thread(find_image, self._settings.kind, self._settings.image)
        self._environment = ENVIRONMENT | self._image.environment
        return await super().__aenter__()

    def _launch(self, stdin: int, stdout: int, log: IO[bytes]) -> subprocess.Popen[bytes]:
        command = _command(self._settings, self.workspace, self._name, self._image)
        # In a session of its own the client outlives Ctrl-C and a killed trainer, and so removes its container.
        return subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=log, start_new_session=True)

    def _wait_for_exit(self, process: subprocess.Popen[bytes]) -> None:
        """A client killed while it starts a container would leave it half made, so it is given time."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            if process.wait(timeout=_ENGINE_SECONDS) == 0:
                return
        process.kill()
        process.wait()
        with contextlib.suppress(SandboxError):  # Most often it is gone already.
            ask_engine(self._settings.kind, "rm", "--force", "--volumes", self._name)
        deadline = time.monotonic() + _ENGINE_SECONDS
        with contextlib.suppress(SandboxError):  # Docker refuses to remove one that it is still removing by itself.
            while ask_engine(self._settings.kind, "container", "inspect", self._name) and time.monotonic() < deadline:
                time.sleep(0.1)


@functools.cache
def find_image(engine: str, name: str) -> Image:
    """Never pulls. Cached, so that a run keeps its image if the name moves to another."""
    if not name:
        raise UserError(f"sandbox.kind is {engine}, so set sandbox.image. See docs/security.md#containers.")
    try:
        found = json.loads(ask_engine(engine, "image", "inspect", "--", name))[0]
    except SandboxError as error:
        raise SandboxError(
            f"{error}\nImages are never pulled for you. Build it, or run: {engine} pull {name}"
        ) from error
    variables = (entry.partition("=") for entry in (found.get("Config") or {}).get("Env") or [])
    return Image(found["Id"].removeprefix("sha256:"), {name: value for name, _, value in variables})


def ask_engine(engine: str, *arguments: str) -> str:
    try:
        result = subprocess.run(
            [program(engine), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ENGINE_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxError(str(error)) from error
    if result.returncode != 0:
        raise SandboxError(result.stderr.strip()[-2000:] or f"{engine} exited with {result.returncode}.")
    return result.stdout.strip()


def _command(settings: SandboxSettings, workspace: str, name: str, image: Image) -> list[str]:
    podman, gvisor, disks = settings.kind == "podman", "runsc" in settings.runtime, disks_for(workspace)
    memory = (settings.memory_mb << 20) + len(disks) * disk_bytes(settings) + SHARED_MEMORY_BYTES + _HEADROOM_BYTES

    command = [program(settings.kind), "run", "--rm", "--interactive", "--pull=never", f"--name={name}"]
    command += ["--log-driver=none", "--no-healthcheck", "--init=false", "--sig-proxy=false"]
    command += ["--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
    command += ["--user=0:0", "--hostname=sandbox", "--workdir=/", f"--shm-size={SHARED_MEMORY_BYTES}"]
    command += [f"--memory={memory}", f"--memory-swap={memory}"]
    # RLIMIT_NPROC would not bind root, and would count all the containers of any other user together.
    # Under gVisor this would count the runtime's own threads, and the limit on memory covers its processes.
    command += [] if gvisor else [f"--pids-limit={thread_limit(settings)}"]
    command += [] if settings.network else ["--network=none"]
    command += [f"--runtime={settings.runtime}"] if settings.runtime else []
    command += [*_PODMAN_OPTIONS, *_within_our_limits()] if podman else []
    if podman and gvisor and not settings.network:
        command += ["--runtime-flag=network=none"]  # gVisor has a network stack, and so a switch, of its own.
    for disk in disks:
        command += [f"--tmpfs={disk}:exec,mode=755,size={disk_bytes(settings)}" + ",notmpcopyup" * podman]
    for source, target in parse_mounts(settings.mounts):
        fields = ["type=bind", f"source={source}", f"target={target}", "readonly", *["bind-nonrecursive"] * podman]
        command += ["--mount=" + ",".join(map(_as_csv, fields))]
    return [*command, "--entrypoint=python3", image.id, *supervisor_arguments(settings, workspace)]


def _within_our_limits() -> list[str]:
    """A local Podman asks for a million of each, which fails where even root may not raise a limit."""
    if platform.system() != "Linux":
        return []
    kinds = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    ceilings = {name: resource.getrlimit(kind)[1] for name, kind in kinds.items()}
    limits = {name: most if 0 <= most < _MAX_ULIMIT else _MAX_ULIMIT for name, most in ceilings.items()}
    return [f"--ulimit={name}={most}:{most}" for name, most in limits.items()]


def _as_csv(field: str) -> str:
    return '"{}"'.format(field.replace('"', '""')) if {",", '"', "\n"} & set(field) else field
