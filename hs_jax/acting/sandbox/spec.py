"""What a task that brings its own image asks of its sandbox."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hs_jax.core.settings import SandboxSettings

IMAGE_WORKSPACE = "."  # As a workspace: the image's own working directory.
PORTABLE_FOLDER = "/.hs-jax"  # Where the sandbox sees the Python that we bring.
PORTABLE_PYTHON = (f"{PORTABLE_FOLDER}/ld.so", "--library-path", f"{PORTABLE_FOLDER}/lib", f"{PORTABLE_FOLDER}/bin/py")
# Docker's defaults, less MKNOD and NET_RAW. None lets a command reach into the supervisor, or undo a mount.
ROOT_CAPABILITIES = (
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
)
_LEAST_MEMORY_MB = 64  # As for sandbox.memory_mb.
_USUAL_PROCESSES = 1024  # Harbor sets no limit, and a build may start hundreds.
_USUAL_STORAGE_MB = 10_240  # sandbox.disk_mb is sized for memory, and would not hold one installed compiler.


@dataclass(frozen=True)
class Recipe:
    """An image to pull by `name`, or else to build from the Dockerfile in `context`, whose content has `digest`."""

    name: str = ""
    context: Path | None = None
    digest: str = ""
    seconds: float = 600.0


@dataclass(frozen=True)
class Machine:
    """Its root is writable, and root can act as root. A limit that is 0 comes from the settings."""

    image: Recipe
    cpus: float = 0.0
    memory_mb: int = 0
    storage_mb: int = 0
    network: bool = False  # It can only keep closed what the user has opened.
    variables: Mapping[str, str] = field(default_factory=dict)

    def applied_to(self, settings: SandboxSettings) -> SandboxSettings:
        return dataclasses.replace(
            settings,
            memory_mb=max(self.memory_mb or settings.memory_mb, _LEAST_MEMORY_MB),
            disk_mb=self.storage_mb or max(settings.disk_mb, _USUAL_STORAGE_MB),
            processes=max(settings.processes, _USUAL_PROCESSES),
            network=self.network and settings.network,
        )
