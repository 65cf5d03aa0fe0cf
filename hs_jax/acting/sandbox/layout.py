"""What is the same in every kind of sandbox: the environment, the writable folders, mounts and the first process."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from hs_jax.acting.sandbox.supervisor.usage import RESERVE_BYTES, THREADS_PER_PROCESS
from hs_jax.core.errors import SandboxError, UserError
from hs_jax.core.files.text import user_path
from hs_jax.core.settings import SandboxSettings

ENVIRONMENT = {
    "PATH": "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin:/opt/sandbox/bin",
    "HOME": "/root",
    "USER": "root",
    "LANG": "C.UTF-8",
    "TZ": "UTC",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "2",  # One thread for each core of a large host would pass the process limit.
}
SHARED_MEMORY_BYTES = 64 << 20
PORTABLE_SOURCE = Path(__file__).with_name("portable.py").read_text()

_HEADROOM_BYTES = 256 << 20  # For the supervisor and the runtime, and so that the poll names a limit first.
_MOUNT = re.compile(r"[^,\s].*?(?::/[^,]*|$)")  # A host path may hold commas.


def _supervisor_source() -> bytes:
    """Its modules in the order of their imports. Each is registered under its name, so none is looked for on disk."""
    folder, text = Path(__file__).with_name("supervisor"), "import sys\n"
    for part in ("wire", "relay", "usage"):
        name, source = f"{__package__}.supervisor.{part}", (folder / f"{part}.py").read_text()
        text += f"exec({source!r}, vars(sys.modules.setdefault({name!r}, type(sys)({name!r}))))\n"
    return (text + (folder / "main.py").read_text()).encode()


SUPERVISOR_SOURCE = _supervisor_source()


def parse_mounts(text: str) -> list[tuple[str, str]]:
    """`sandbox.mounts` as pairs of a host path and the path inside."""
    mounts = []
    for item in map(str.strip, _MOUNT.findall(text)):
        source, _, target = item.rpartition(":")
        if not source or not target.startswith("/"):
            raise UserError(f"sandbox.mounts: write {item} as HOST_PATH:/path/inside.")
        if not user_path(source).exists():
            raise UserError(f"sandbox.mounts: {source} does not exist.")
        mounts.append((str(user_path(source).resolve()), target))
    return mounts


def disks_for(workspace: str) -> list[str]:
    """Everything writable is a tmpfs: it has a size, and it vanishes with the sandbox however that ends."""
    return ["/root", "/tmp", *([] if f"{workspace}/".startswith(("/root/", "/tmp/")) else [workspace])]


def disk_bytes(settings: SandboxSettings) -> int:
    return (settings.disk_mb << 20) + RESERVE_BYTES


def memory_bytes(settings: SandboxSettings, disks: Sequence[str]) -> int:
    """What the kernel enforces on a container, whose disks count as memory."""
    return (settings.memory_mb << 20) + len(disks) * disk_bytes(settings) + SHARED_MEMORY_BYTES + _HEADROOM_BYTES


def thread_limit(settings: SandboxSettings) -> int:
    """What the kernel enforces between two polls. It counts threads as processes."""
    return THREADS_PER_PROCESS * settings.processes


def supervisor_arguments(
    settings: SandboxSettings, workspace: str, threads: int = 0, writable_root: bool = False
) -> list[str]:
    """For the sandbox's Python, which reads the program from its input: no file of the host need be in reach."""
    start = f"import sys; exec(sys.stdin.buffer.read({len(SUPERVISOR_SOURCE)}))"
    limits = map(str, (settings.memory_mb << 20, settings.processes, threads, (settings.disk_mb << 20) * writable_root))
    return ["-I", "-S", "-X", "utf8", "-c", start, *limits, workspace, *([] if writable_root else disks_for(workspace))]


def program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise SandboxError(f"{name} is not installed.")
