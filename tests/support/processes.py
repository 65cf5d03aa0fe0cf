"""Looks for the processes that a test started, by a word in their command line."""

import contextlib
import random
import time
from pathlib import Path


def unique_seconds():
    """An argument for `sleep` that no other process has."""
    return f"600.{random.SystemRandom().randrange(10**12)}"


def processes_with(word):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if word.encode() in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
    return found


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def children():
    found = set()
    for path in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):  # A thread has just ended.
            found.update(path.read_text().split())
    return found


def count_descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))
