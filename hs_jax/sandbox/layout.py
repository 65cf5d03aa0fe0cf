"""The bubblewrap command line: what exists inside a sandbox, and who runs it."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from hs_jax.errors import SandboxError, UserError
from hs_jax.sandbox.supervisor import RESERVE_BYTES
from hs_jax.settings import SandboxSettings
from hs_jax.textfiles import user_path

PYTHON = "/usr/bin/python3"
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

_MOUNT = re.compile(r"[^,\s].*?(?::/[^,]*|$)")  # A host path may hold commas.
_NOBODY = "65534"
_SUPERVISOR = "/opt/sandbox/supervisor.py"
_GENERATED_FILES = {
    "/etc/passwd": b"root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "/etc/group": b"root:x:0:\nnogroup:x:65534:\n",
    "/etc/hosts": b"127.0.0.1 localhost sandbox\n::1 localhost\n",
    _SUPERVISOR: Path(__file__).with_name("supervisor.py").read_bytes(),
}
_HOST_FILES = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/os-release", "/etc/mime.types")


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


def bubblewrap_command(settings: SandboxSettings, workspace: str, pass_file: Callable[[bytes], int]) -> list[str]:
    """`pass_file` turns content into a descriptor that the command will inherit."""
    mounts = parse_mounts(settings.mounts)
    launcher: list[str] = []
    if os.geteuid() == 0:
        launcher, mounts = _as_nobody(mounts)
    # Everything writable is a tmpfs: it has a size, and it vanishes with the sandbox however that ends.
    disks = ["/root", "/tmp", *([] if workspace.startswith(("/root/", "/tmp/")) else [workspace])]
    disk_bytes = str((settings.disk_mb << 20) + RESERVE_BYTES)

    command = [*launcher, _program("bwrap"), "--unshare-all", "--unshare-user", "--disable-userns"]
    command += ["--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL"]
    command += ["--uid", "0", "--gid", "0", "--hostname", "sandbox", "--chdir", "/"]
    command += ["--ro-bind", "/usr", "/usr", "--symlink", PYTHON, "/opt/sandbox/bin/python"]
    for top in map(Path, ("/bin", "/sbin", "/lib", "/lib32", "/lib64")):
        link = top.is_symlink()
        command += ["--symlink", str(top.readlink()), str(top)] if link else ["--ro-bind-try", str(top), str(top)]
    for path in _HOST_FILES:
        command += ["--ro-bind-try", path, path]
    for path, content in _GENERATED_FILES.items():
        command += ["--perms", "0644", "--file", str(pass_file(content)), path]
    command += ["--proc", "/proc", "--dev", "/dev", "--size", str(64 << 20), "--tmpfs", "/dev/shm"]
    for disk in disks:
        command += ["--size", disk_bytes, "--tmpfs", disk]
    command += ["--dir", workspace]
    for source, target in mounts:
        command += ["--ro-bind", source, target]
    command += ["--remount-ro", "/dev", "--remount-ro", "/"]
    return [*command, PYTHON, "-I", "-S", _SUPERVISOR, str(settings.memory_mb << 20), str(settings.processes), *disks]


def _as_nobody(mounts: Sequence[tuple[str, str]]) -> tuple[list[str], list[tuple[str, str]]]:
    """The launcher that gives up root, and the mounts as `nobody` can reach them.

    Even without capabilities the host's root owns /dev/null and all of /usr, and no process limit binds it.
    """
    launcher = [_program("setpriv"), "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups"]
    if not mounts:
        return launcher, []
    # A source may lie under a private folder, so root first binds each in the open, in a namespace of its own.
    staging = [_program("bwrap"), "--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", "/tmp"]
    for index, (source, _) in enumerate(mounts):
        staging += ["--ro-bind", source, f"/tmp/{index}"]
    return staging + launcher, [(f"/tmp/{index}", target) for index, (_, target) in enumerate(mounts)]


def _program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise SandboxError(f"{name} is not installed.")
