"""A sandbox made by bubblewrap, over the host's /usr or over an unpacked image."""

import contextlib
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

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
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import user_path
from hs_jax.core.settings import SandboxSettings

PYTHON = "/usr/bin/python3"

_NOBODY = "65534"
_GENERATED_FILES = {
    "/etc/passwd": b"root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "/etc/group": b"root:x:0:\nnogroup:x:65534:\n",
    "/etc/hosts": b"127.0.0.1 localhost sandbox\n::1 localhost\n",
}
_HOST_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_HOST_FILES = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/os-release", "/etc/mime.types")
_HOST_CERTIFICATES = ("/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust", "/etc/ca-certificates")
_NOT_FROM_AN_IMAGE = ("/dev", "/proc", "/sys", "/root", "/tmp", "/etc/hosts", "/etc/resolv.conf")


class BubblewrapSandbox(SupervisedSandbox[subprocess.Popen[bytes]]):
    def _launch(self, stdin: int, stdout: int, log: IO[bytes]) -> subprocess.Popen[bytes]:
        self._shares_ports = self._settings.network
        inherited: list[int] = []
        with contextlib.ExitStack() as files:

            def pass_file(content: bytes) -> int:
                # Not memfd_create, which conda-forge's Python lacks.
                file = files.enter_context(tempfile.TemporaryFile(dir="/dev/shm"))
                file.write(content)
                file.seek(0)
                inherited.append(file.fileno())
                return file.fileno()

            command = _command(self._settings, self.workspace, pass_file)
            # The launcher's own environment would be readable inside, so it gets none. Its own session
            # keeps Ctrl-C from reaching it before the episode is cancelled.
            return subprocess.Popen(
                command, stdin=stdin, stdout=stdout, stderr=log, env={}, pass_fds=inherited, start_new_session=True
            )

    def _wait_for_exit(self, process: subprocess.Popen[bytes]) -> None:
        """bubblewrap exits after the last process inside."""
        try:
            process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def counts_processes_per_sandbox() -> bool:
    """Before Linux 5.14 the limit counts all that the user runs on the host."""
    return [int(part) for part in os.uname().release.replace("-", ".").split(".")[:2]] >= [5, 14]


def folder_digest(image: str) -> str:
    """Of the names, links and contents in an unpacked image. Owners and times differ between copies."""
    root, digest = _image_folder(image), hashlib.sha256()
    for path in sorted(root.rglob("*")):
        digest.update(ascii(str(path.relative_to(root))).encode())
        with contextlib.suppress(PermissionError):  # Then no sandbox can read it either.
            if path.is_symlink():
                digest.update(bytes(path.readlink()))
            elif path.is_file():
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _command(settings: SandboxSettings, workspace: str, pass_file: Callable[[bytes], int]) -> list[str]:
    """`pass_file` turns content into a descriptor that the command will inherit."""
    mounts, disks = parse_mounts(settings.mounts), disks_for(workspace)
    image = _image_folder(settings.image) if settings.image else None
    sources = [source for source, _ in mounts] + ([str(image)] if image else [])
    launcher, reachable = _as_nobody(sources) if os.geteuid() == 0 else ([], sources)

    command = [*launcher, program("bwrap"), "--unshare-all", "--unshare-user", "--disable-userns"]
    command += ["--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL"]
    command += ["--uid", "0", "--gid", "0", "--hostname", "sandbox", "--chdir", "/"]
    if image:
        covered = [*_NOT_FROM_AN_IMAGE, *disks, *(target for _, target in mounts)]
        command += _image_files(image, Path(reachable[-1]), Path("/"), list(map(Path, covered)))
    else:
        command += _host_files(settings.network)
    for path in ["/etc/hosts"] if image else _GENERATED_FILES:
        command += ["--perms", "0644", "--file", str(pass_file(_GENERATED_FILES[path])), path]
    if settings.network:
        command += ["--share-net", "--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
    command += ["--proc", "/proc", "--dev", "/dev", "--size", str(SHARED_MEMORY_BYTES), "--tmpfs", "/dev/shm"]
    for disk in disks:
        command += ["--size", str(disk_bytes(settings)), "--tmpfs", disk]
    for source, (_, target) in zip(reachable, mounts, strict=False):
        command += ["--ro-bind", source, target]
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--setenv", "PATH", ENVIRONMENT["PATH"]]
    threads = thread_limit(settings) if counts_processes_per_sandbox() else 0
    return [*command, "python3" if image else PYTHON, *supervisor_arguments(settings, workspace, threads)]


def _host_files(network: bool) -> list[str]:
    options = ["--symlink", PYTHON, "/opt/sandbox/bin/python"]
    for top in map(Path, _HOST_PROGRAMS):
        link = top.is_symlink()
        options += ["--symlink", str(top.readlink()), str(top)] if link else ["--ro-bind-try", str(top), str(top)]
    for path in _HOST_FILES + (_HOST_CERTIFICATES if network else ()):
        options += ["--ro-bind-try", path, path]
    return options


def _image_files(folder: Path, reachable: Path, inside: Path, covered: Sequence[Path]) -> list[str]:
    """A read-only folder has no room for a new mount point, so one on the way to any is bound entry by entry."""
    options = []
    for entry in sorted(folder.iterdir()):
        source, target = reachable / entry.name, inside / entry.name
        if target in covered:
            continue
        if entry.is_symlink():
            options += ["--symlink", str(entry.readlink()), str(target)]
        elif entry.is_dir() and any(path.is_relative_to(target) for path in covered):
            options += ["--dir", str(target), *_image_files(entry, source, target, covered)]
        else:
            options += ["--ro-bind", str(source), str(target)]
    return options


def _image_folder(image: str) -> Path:
    folder = user_path(image).resolve()
    if not (folder / "usr").is_dir() or folder == Path("/"):
        raise UserError(
            f"sandbox.image: {image} is not a folder with an unpacked image. Unpack one as docs/security.md#containers "
            "shows, or set sandbox.kind to podman or docker."
        )
    return folder


def _as_nobody(sources: Sequence[str]) -> tuple[list[str], list[str]]:
    """The launcher that gives up root, and where `nobody` can reach each source.

    Even without capabilities the host's root owns /dev/null and all of /usr, and no process limit binds it.
    """
    launcher = [program("setpriv"), "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups"]
    if not sources:
        return launcher, []
    # A source may lie under a private folder, so root first binds each in the open, in a namespace of its own.
    staging = [program("bwrap"), "--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", "/tmp"]
    for index, source in enumerate(sources):
        staging += ["--ro-bind", source, f"/tmp/{index}"]
    return staging + launcher, [f"/tmp/{index}" for index in range(len(sources))]
