"""Measures what a sandbox takes of memory, threads and disk."""

import os
import resource
import time

RECOUNT_SECONDS = 2.0
THREADS_PER_PROCESS = 4
MAX_FILES = 100_000  # Empty files take no room on a tmpfs, only kernel memory.
RESERVE_BYTES = 4 << 20


class WritableRoot:
    """It shares its disk with other sandboxes, and counting its files is slow.

    So they are counted only once the disk has lost more room than this sandbox may still take.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.taken_at_most, self.free = limit, 0, free_bytes()
        self.started, self.counted = time.time() - 0.02, 0.0  # Files are stamped by a coarser clock.

    def is_full(self) -> bool:
        before, self.free = self.free, free_bytes()
        self.taken_at_most += max(before - self.free, 0)
        if self.taken_at_most <= self.limit or time.monotonic() - self.counted < RECOUNT_SECONDS:
            return False
        self.taken_at_most, self.counted = self.count(), time.monotonic()
        return self.taken_at_most > self.limit

    def count(self) -> int:
        sizes, folders, device = {}, ["/"], device_of("/")
        while folders:
            try:
                for entry in list(os.scandir(folders.pop())):
                    status = entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False) and status.st_dev == device:
                        folders.append(entry.path)
                    if status.st_ctime >= self.started:
                        sizes[status.st_ino] = 512 * status.st_blocks
            except OSError:  # It changed meanwhile.
                pass
        return sum(sizes.values())


def reserve_room(disk: str) -> int:
    file = os.open(f"{disk}/.reserve", os.O_CREAT | os.O_RDWR)
    os.unlink(f"{disk}/.reserve")
    os.posix_fallocate(file, 0, RESERVE_BYTES)
    return file


def free_bytes() -> int:
    disk = os.statvfs("/")
    return disk.f_bfree * disk.f_frsize


def device_of(path: str) -> "int | None":
    try:
        return os.stat(path).st_dev
    except OSError:
        return None


def count_threads(pid: str) -> int:
    """Only a pod can pass this limit. Elsewhere the kernel holds to it."""
    try:
        return os.stat(f"/proc/{pid}/task").st_nlink - 2
    except OSError:
        return 0


def private_memory(pid: str) -> int:
    try:
        with open(f"/proc/{pid}/statm", "rb") as file:
            _, resident, shared = map(int, file.read().split()[:3])
    except (OSError, ValueError):
        return 0
    return (resident - shared) * resource.getpagesize()


def own_share_of_memory(pid: str) -> int:
    """Slower to find, but a page that forked processes share counts once. Another user's process does not tell."""
    try:
        with open(f"/proc/{pid}/smaps_rollup", "rb") as file:
            return int(file.read().split(b"Pss_Anon:")[1].split()[0]) << 10
    except (OSError, IndexError):
        return private_memory(pid)
