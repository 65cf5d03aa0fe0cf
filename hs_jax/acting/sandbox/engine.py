"""Podman's or Docker's command line."""

import functools
import json
import platform
import resource
import subprocess
from typing import NamedTuple

from hs_jax.acting.sandbox.layout import program
from hs_jax.core.errors import SandboxError, UserError

ENGINE_SECONDS = 300  # An engine starts and removes containers nearly one at a time.
_MAX_ULIMIT = 32_768  # Podman lowers its own limit on processes to kernel.pid_max, which is often this.


class Image(NamedTuple):
    id: str
    environment: dict[str, str]
    user: str = ""
    entrypoint: tuple[str, ...] = ()
    folder: str = "/"


@functools.cache
def find_image(engine: str, name: str) -> Image:
    """Never pulls. Cached, so that a run keeps its image if the name moves to another."""
    if not name:
        raise UserError(f"sandbox.kind is {engine}, so set sandbox.image. See docs/security.md#containers.")
    try:
        found = json.loads(ask_engine(engine, "image", "inspect", "--", name))[0]
    except SandboxError as error:
        raise SandboxError(f"{error}\nIt is never pulled for you. Build it, or run: {engine} pull {name}") from error
    config = found.get("Config") or {}
    variables = {name: value for entry in config.get("Env") or [] for name, _, value in [entry.partition("=")]}
    entrypoint, folder = tuple(config.get("Entrypoint") or ()), config.get("WorkingDir") or "/"
    return Image(found["Id"].removeprefix("sha256:"), variables, config.get("User") or "0", entrypoint, folder)


def ask_engine(engine: str, *arguments: str) -> str:
    try:
        result = subprocess.run(
            [program(engine), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=ENGINE_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxError(str(error)) from error
    if result.returncode != 0:
        raise SandboxError(result.stderr.strip()[-2000:] or f"{engine} exited with {result.returncode}.")
    return result.stdout.strip()


def within_our_limits() -> list[str]:
    """A local Podman asks for a million of each, which fails where even root may not raise a limit."""
    if platform.system() != "Linux":
        return []
    kinds = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    ceilings = {name: resource.getrlimit(kind)[1] for name, kind in kinds.items()}
    limits = {name: most if 0 <= most < _MAX_ULIMIT else _MAX_ULIMIT for name, most in ceilings.items()}
    return [f"--ulimit={name}={most}:{most}" for name, most in limits.items()]


def mount_option(engine: str, source: str, target: str, *flags: str) -> str:
    fields = [
        "type=bind",
        f"source={source}",
        f"target={target}",
        *flags,
        *["bind-nonrecursive"] * (engine == "podman"),
    ]
    return "--mount=" + ",".join(map(_as_csv, fields))


def _as_csv(field: str) -> str:
    return '"{}"'.format(field.replace('"', '""')) if {",", '"', "\n"} & set(field) else field
