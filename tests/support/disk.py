"""A small disk that a test can fill: a tmpfs in the namespaces of a child process, reached through /proc."""

import contextlib
import errno
import os
import subprocess
from pathlib import Path
from unittest import mock


class Disk:
    def __init__(self, path):
        self.path, self._ballast = path, path / "ballast"

    def fill(self, leaving=0):
        with self._ballast.open("ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                assert error.errno == errno.ENOSPC
        os.truncate(self._ballast, self._ballast.stat().st_size - leaving)

    def make_room(self):
        self._ballast.unlink()


@contextlib.contextmanager
def small_disk(mount_point, megabytes=32):
    mount_point.mkdir()
    namespace = ["bwrap", "--unshare-user", "--die-with-parent", "--dev-bind", "/", "/"]
    command = [*namespace, "--size", str(megabytes << 20), "--tmpfs", mount_point, "sh", "-c", "echo $$; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        path, resolve = Path(f"/proc/{int(holder.stdout.readline())}/root{mount_point}"), Path.resolve
        # Resolved, the path would lead back to our own namespace.
        with mock.patch.object(Path, "resolve", lambda p, **k: p if p.is_relative_to(path) else resolve(p, **k)):
            yield Disk(path)
