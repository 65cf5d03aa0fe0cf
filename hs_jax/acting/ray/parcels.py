"""Copies of the driver's files. A node lays them out under one folder as they lie under the driver's root.

So relative paths, links and names mean there what they mean here, and no setting has to be rewritten.
"""

import contextlib
import fcntl
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

CHUNK_BYTES = 64 << 20


class Packer:
    """Each file goes into only the first parcel that asks for it."""

    def __init__(self) -> None:
        self._packed: set[Path] = set()

    def pack(self, paths: Iterable[Path]) -> Iterator[bytes]:
        """A tar archive in chunks, or nothing if all was packed before."""
        paths = [path.absolute() for path in paths if os.access(path, os.R_OK)]
        steps = dict.fromkeys(step for path in paths for step in (*reversed(path.parents), path))
        with tempfile.TemporaryFile() as file:
            with tarfile.open(fileobj=file, mode="w") as archive:
                self._add(archive, Path.cwd())
                for step in steps:
                    if step.is_symlink():  # Made relative, so that it stays within the copy.
                        link = step.parent.resolve() / step.name
                        self._add(archive, link, os.path.relpath(step.resolve(), link.parent))
                    self._add(archive, step.resolve())
                for path in paths:
                    for inside in path.resolve().rglob("*") if path.is_dir() else ():
                        self._add(archive, inside)
                if not archive.getmembers():
                    return
            file.seek(0)
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def _add(self, archive: tarfile.TarFile, path: Path, target: str = "") -> None:
        if path in self._packed or path == path.parent:
            return
        self._packed.add(path)
        if member := archive.gettarinfo(path):  # None for a socket.
            member.linkname = target or member.linkname
            member.mode |= 0o700 if member.isdir() else 0  # Later parcels add to it.
            if member.isfile():
                with path.open("rb") as content:
                    archive.addfile(member, content)
            elif not member.isdev():
                archive.addfile(member)


class Depot:
    """One run's copies on one node, which all its workers there share."""

    def __init__(self, folder: Path) -> None:
        self.root = folder / "root"
        self._folder = folder
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _locked(folder.parent / ".lock"):
            self.root.mkdir(parents=True, exist_ok=True)
            self._in_use = (folder / "in-use").open("a")
            fcntl.flock(self._in_use, fcntl.LOCK_SH)
            self._remove_unused()

    def unpack(self, number: int, chunks: Iterable[bytes]) -> None:
        """`chunks` is read only if no worker on this node has unpacked that parcel."""
        done = self._folder / f"parcel-{number}"
        with _locked(self._folder / ".lock"):
            if done.exists():
                return
            with tempfile.TemporaryFile(dir=self._folder) as file:
                file.writelines(chunks)
                file.seek(0)
                with tarfile.open(fileobj=file) as archive:
                    archive.extraction_filter = lambda member, _: member  # The driver's own, with modes and links.
                    archive.extractall(self.root)
            done.touch()

    def close(self) -> None:
        with _locked(self._folder.parent / ".lock"):
            self._in_use.close()
            self._remove_unused()

    def _remove_unused(self) -> None:
        """Also what killed runs have left."""
        for mark in list(self._folder.parent.glob("*/in-use")):
            with contextlib.suppress(BlockingIOError), _locked(mark, fcntl.LOCK_NB):
                shutil.rmtree(mark.parent, ignore_errors=True)


@contextlib.contextmanager
def _locked(path: Path, flags: int = 0) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | flags)
        yield
