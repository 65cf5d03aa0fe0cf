"""Makes all that an agent left readable, and removes its links into the paths that are given as arguments.

Checkers are written for a real root, whom no mode stops. And a link could pass a grader's file off as the agent's work.
This runs on the sandbox's own Python (3.8 or later), in the workspace.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Iterator


def walk(*tops: str) -> Iterator[tuple[str, os.stat_result]]:
    """Each name is one in the current folder, since a tree may be deeper than a path can be long."""
    home = os.open(".", os.O_PATH)
    for top in filter(os.path.lexists, tops):
        device, pending = os.lstat(top).st_dev, [[top]]
        while pending:
            if not pending[-1]:
                pending.pop()
                os.chdir("..")
                continue
            with contextlib.suppress(OSError):  # What stays closed is not the agent's.
                status = os.lstat(name := pending[-1].pop())
                yield name, status
                if stat.S_ISDIR(status.st_mode) and status.st_dev == device:
                    names = os.listdir(name)
                    os.chdir(name)
                    pending.append(names)
        os.chdir(home)


def reopen(name: str, mode: int) -> None:
    needed = 0o500 if stat.S_ISDIR(mode) else 0o400
    if mode & needed != needed:
        with contextlib.suppress(OSError):
            os.chmod(name, mode | needed)


def may_lead_into(link: str, targets: set[tuple[int, int]]) -> bool:
    """Also by way of /proc, which leads each process to another place, or once the grader has written a file."""
    parts = os.readlink(link).split("/")
    way = ["/".join(parts[:count]) or "/" for count in range(1, len(parts) + 1)]
    way = [".", *filter(os.path.exists, way)]
    if any(os.stat(step).st_dev == os.stat("/proc").st_dev for step in way):
        return True
    return identity(os.stat(link)) in targets if os.path.exists(link) else is_writable(way[-1])


def is_writable(path: str) -> bool:
    return not os.statvfs(path).f_flag & os.ST_RDONLY


def identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def remove(link: str) -> None:
    mode = os.stat(".").st_mode
    os.chmod(".", mode | 0o200)
    os.unlink(link)
    os.chmod(".", mode)


if __name__ == "__main__":
    places = filter(os.path.isdir, (".", "/root", "/tmp", "/dev/shm"))
    writable = list(filter(is_writable, places))
    for entry, found in walk(*writable):  # First, since a link's way may lead through any folder.
        reopen(entry, found.st_mode)
    if guarded := {identity(found) for _, found in walk(*sys.argv[1:])}:
        for entry, found in walk(*writable):
            if stat.S_ISLNK(found.st_mode) and may_lead_into(entry, guarded):
                remove(entry)
