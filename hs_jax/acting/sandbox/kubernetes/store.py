"""Runs in an init container, on Python 3.8 or later: receives those of a sandbox's mounts that its cache lacks.

It reads a line of names, and answers with a line of the missing. Each then comes as its length on a line, and a tar.
"""

import contextlib
import sys
import tarfile
import tempfile
from pathlib import Path


def receive(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as unfinished, tempfile.TemporaryFile(dir=unfinished) as file:
        left = int(sys.stdin.buffer.readline())
        while left:
            left -= file.write(sys.stdin.buffer.read(min(left, 1 << 20))) or sys.exit("The mount was cut short.")
        file.seek(0)
        with tarfile.open(fileobj=file) as archive:
            archive.extraction_filter = lambda member, _: member  # It is the user's own, links and all.
            archive.extractall(f"{unfinished}/whole")
        with contextlib.suppress(OSError):  # Another pod was quicker.
            Path(unfinished, "whole").rename(folder)


if __name__ == "__main__":
    cache = Path(sys.argv[1])
    missing = [name for name in sys.stdin.buffer.readline().decode().split() if not (cache / name).exists()]
    print(*missing, flush=True)
    for name in missing:
        receive(cache / name)
