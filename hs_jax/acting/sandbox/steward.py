"""Does as root what a task's life in its own image needs. An agent there can replace any program, but not this one.

It runs on the portable Python (3.8 or later). The host sends a function's name and arguments, and gets JSON back.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import json
import marshal
import os
import shutil
import stat
import sys

MAX_READ_BYTES = 1 << 16


def account(user: str) -> tuple[list[int], str]:
    """The ids of `NAME[:GROUP]`, as the user's, its group's and those of its other groups. And its home."""
    name, _, group = user.partition(":")
    users, groups = _table("/etc/passwd", 7), _table("/etc/group", 4)
    unlisted = [["", "", name, "0", "", "/"]] if name.isdigit() else []
    found = [row for row in users if name in (row[0], row[2])] or unlisted
    chosen = [row[2] for row in groups if row[0] == group] or [group] * group.isdigit()
    if not found or (group and not chosen):
        sys.exit(f"The image has no user {user}.")
    name, _, uid, gid, _, home, *_ = found[0]
    others = [row[2] for row in groups if name and name in row[3].split(",")]
    return list(map(int, [uid, chosen[0]] if group else [uid, gid, *others])), home


def place(folder: str, files: list[tuple[str, bytes, bool]], owner: list[int]) -> None:
    """A path that ends in / is a folder. What else is in the way goes. Only root's links are followed."""
    os.makedirs(folder, exist_ok=True)
    for name, content, executable in files:
        path = folder
        *parents, last = name.split("/")
        for parent in parents:
            is_roots = os.path.isdir(path := os.path.join(path, parent)) and os.lstat(path).st_uid == 0
            if not is_roots and _make_folder(path):
                os.chown(path, *owner[:2])
        if last:
            _remove(path := os.path.join(path, last))
            with open(path, "xb") as file:
                file.write(content)
            os.chmod(path, 0o755 if executable else 0o644)
            os.chown(path, *owner[:2])


def listing(folder: str) -> list[str]:
    return [os.path.join(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files]


def make_open(folders: list[str]) -> None:
    """Leaves real folders that all may write to."""
    for folder in folders:
        path = "/"
        for name in folder.strip("/").split("/"):
            _make_folder(path := os.path.join(path, name))
        os.chmod(path, 0o777)


def reset(folders: list[str], kept: list[str]) -> None:
    """Also removes all that is in them, but for the paths in `kept`."""
    make_open(folders)
    for path in {path for folder in folders for path in listing(folder)}.difference(kept):
        _remove(path)


def read(paths: list[str]) -> list[str | None]:
    return [_plain_file(path) for path in paths]


def _plain_file(path: str) -> str | None:
    if not os.path.lexists(path) or not stat.S_ISREG(os.lstat(path).st_mode):
        return None
    with open(path, "rb") as file:
        return file.read(MAX_READ_BYTES).decode(errors="replace")


def sessions() -> list[int]:
    return [session for _, session in _processes().values()]


def is_running(command: list[str]) -> bool:
    return any(_content(f"/proc/{pid}/cmdline").split("\0")[:-1] == command for pid in _processes())


def stop_all_but_servers(services: list[int]) -> None:
    """Spares the sessions in `services`, those in which a process listens on a socket, and their descendants."""
    _signal_to(-1, signal.SIGSTOP)  # At one stroke, so that none can fork away.
    processes, sockets = _processes(), _listening_sockets()
    serving = {*services, *(session for pid, (_, session) in processes.items() if _holds(pid, sockets))}
    spared = {pid for pid, (_, session) in processes.items() if session in serving}  # A server may write to a `tee`.
    while children := {pid for pid, (parent, _) in processes.items() if parent in spared} - spared:
        spared |= children
    for pid in processes.keys() - spared:
        _signal_to(pid, signal.SIGKILL)
    _signal_to(-1, signal.SIGCONT)


def _processes() -> dict[int, tuple[int, int]]:
    """The parent and the session of each, without the supervisor and this one."""
    pids = {int(name) for name in os.listdir("/proc") if name.isdigit()} - {1, os.getpid()}
    fields = {pid: _content(f"/proc/{pid}/stat").rpartition(")")[2].split() for pid in pids}
    return {pid: (int(own[1]), int(own[3])) for pid, own in fields.items() if own}


def _listening_sockets() -> set[str]:
    def rows(*names: str) -> list[list[str]]:
        return [line.split() for name in names for line in _content(f"/proc/net/{name}").splitlines()[1:]]

    inodes = [row[9] for row in rows("tcp", "tcp6") if row[3] == "0A"]
    inodes += [row[9] for row in rows("udp", "udp6") if row[3] == "07"]
    inodes += [row[6] for row in rows("unix") if row[3:4] == ["00010000"]]
    return {f"socket:[{inode}]" for inode in inodes}


def _holds(pid: int, sockets: set[str]) -> bool:
    """Only a process's own user may look. If none may, it is a daemon that has given up root."""
    status = {line[:3]: line.split() for line in _content(f"/proc/{pid}/status").splitlines()}
    if "Uid" not in status:
        return False
    os.setegid(int(status["Gid"][2]))
    os.seteuid(uid := int(status["Uid"][2]))
    try:
        return any(os.readlink(entry.path) in sockets for entry in list(os.scandir(f"/proc/{pid}/fd")))
    except OSError:
        return uid != 0
    finally:
        os.seteuid(0)
        os.setegid(0)


def _signal_to(target: int, number: int) -> None:
    try:
        os.kill(target, number)
    except ProcessLookupError:
        pass


def _content(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _table(path: str, columns: int) -> list[list[str]]:
    return [row for line in _content(path).splitlines() if len(row := line.split(":")) == columns]


def _make_folder(path: str) -> bool:
    if os.path.isdir(path) and not os.path.islink(path):
        return False
    _remove(path)
    os.mkdir(path)
    return True


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


if __name__ == "__main__":
    function, arguments = marshal.loads(sys.stdin.buffer.read())
    print(json.dumps(globals()[function](*arguments)))
