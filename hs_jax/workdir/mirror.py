"""A temporary local copy of a folder in a bucket, in which files can be appended to and renamed.

Only the holder of the folder's lease uploads, and only over the generation that it knows. So neither a run that was
taken for dead nor a file that was never fetched can overwrite anything.
"""

import _thread
import atexit
import contextlib
import os
import shutil
import signal
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import BucketPath, OvertakenError
from hs_jax.core.terminal import warn
from hs_jax.core.trajectory.image_store import IMAGES
from hs_jax.workdir import layout, lease

SYNC_SECONDS = 30.0
_WRITTEN_ONCE = f"{layout.EPISODES}/step_*"  # And never read back, so they need not fill the disk.
_NOT_MIRRORED = (layout.CHECKPOINTS, layout.START, layout.COMPILED)  # Orbax and JAX use the bucket.
_STOP = signal.SIGUSR2  # Not SIGINT, which a shell's background jobs ignore.
_Stamp = tuple[int, ...]


class Mirror:
    def __init__(self, remote: BucketPath) -> None:
        self.remote = remote
        self.local = Path(tempfile.gettempdir(), f"hs_jax-{uuid.uuid4().hex}").resolve()
        self._generations: dict[str, int] = {}  # Of all files in the bucket.
        self._stamps: dict[str, _Stamp] = {}  # Of local files, when they last equalled the bucket's.
        self._lease: lease.Lease | None = None
        self._mutex = threading.Lock()

    def open(self) -> None:
        """Starts afresh from the bucket, with the JSON files at the top and the folder `model`."""
        shutil.rmtree(self.local, ignore_errors=True)
        files, folders = self.remote.listing()
        for folder in set(folders).difference(_NOT_MIRRORED):
            files |= {f"{folder}/{name}": n for name, n in (self.remote / folder).listing(deep=True)[0].items()}
        self._generations, self._stamps = {name: n for name, n in files.items() if _is_plain(name)}, {}
        self.local.mkdir(mode=0o700)
        atexit.register(shutil.rmtree, self.local, ignore_errors=True)
        for name in self.names():
            if name.startswith(f"{layout.MODEL}/") or ("/" not in name and name.endswith((".json", ".jsonl"))):
                self.fetch(name)

    def names(self, under: str = "") -> list[str]:
        """Of the files in the bucket, fetched or not, that are `under` or lie in it."""
        return [name for name in list(self._generations) if not under or f"{name}/".startswith(f"{under}/")]

    def fetch(self, under: str) -> None:
        with self._mutex:
            for name in self.names(under):
                if name not in self._stamps:
                    path = self.local / name
                    path.parent.mkdir(parents=True, exist_ok=True)
                    partial = path.with_name(".fetching")  # Or a sync would upload half a file over the whole one.
                    partial.write_bytes((self.remote / name).read_bytes())
                    partial.replace(path)
                    self._stamps[name] = _stamp(path)

    def forget(self, unwanted: Callable[[str], bool]) -> None:
        """Makes files that were never fetched count as deleted here, so that the next sync removes them."""
        with self._mutex:
            self._stamps |= dict.fromkeys(filter(unwanted, self.names()), ())

    def sync(self) -> None:
        """Raises, before it writes anything, if the lease is lost."""
        if not self._lease:
            return
        with self._mutex:
            self._lease.renew()
            present = self._local_stamps()
            for name in self._stamps.keys() - present.keys():
                (self.remote / name).remove(self._generations[name])
                del self._stamps[name], self._generations[name]
            changed = sorted((name for name in present if present[name] != self._stamps.get(name)), key=_upload_order)
            # Read in the opposite order, so that an index is never ahead of its episodes while both grow.
            contents = {name: _whole_content(self.local / name) for name in reversed(changed)}
            # An episode that was just read may name an image that is newer than the list.
            for name, stamp in self._local_stamps().items():
                if name.startswith(f"{IMAGES}/") and name not in present:
                    present[name], contents[name] = stamp, _whole_content(self.local / name)
            for name in sorted(contents, key=_upload_order):
                if (data := contents.pop(name)) is not None:
                    written = (self.remote / name).write(data, self._lease.holder, self._generations.get(name, 0))
                    self._generations[name], self._stamps[name] = written.generation, present[name]
                    if fnmatchcase(name, _WRITTEN_ONCE):
                        (self.local / name).unlink(missing_ok=True)
                        del self._stamps[name]

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Holds the lease, and syncs in the background and at the end."""
        held = lease.Lease(self.remote)
        held.take()
        try:
            self._lease = held
            with _repeating(held.renew, lease.RENEW_SECONDS):
                self.open()
                try:
                    with _repeating(self.sync, SYNC_SECONDS, rest=10):
                        yield
                except BaseException:
                    try:
                        self.sync()
                    except UserError as error:  # It must not hide the first one.
                        warn(f"The newest files were not uploaded. {error}")
                    raise
                self.sync()
        finally:
            self._lease = None
            held.release()

    def _local_stamps(self) -> dict[str, _Stamp]:
        stamps = {}
        for path in (Path(folder, file) for folder, _, files in os.walk(self.local) for file in files):
            if _is_plain(name := path.relative_to(self.local).as_posix()):
                with contextlib.suppress(FileNotFoundError):
                    stamps[name] = _stamp(path)
        return stamps


@contextlib.contextmanager
def _repeating(action: Callable[[], None], seconds: float, rest: float = 0) -> Iterator[None]:
    """Repeats `action` in a thread, pausing for `seconds`, or for `rest` times as long as it took if that is more.

    If it is overtaken, the main thread is stopped as by Ctrl-C, and the reason raised.
    """
    stop, overtaken = threading.Event(), list[OvertakenError]()
    in_main_thread = threading.current_thread() is threading.main_thread()

    def repeat() -> None:
        took = 0.0
        while not overtaken and not stop.wait(max(seconds, rest * took)):
            start, took = time.monotonic(), 0.0
            try:
                action()
                took = time.monotonic() - start
            except OvertakenError as error:
                overtaken.append(error)
                if in_main_thread and not stop.is_set():
                    _thread.interrupt_main(_STOP)
            except UserError as error:
                warn(str(error))

    handler = signal.signal(_STOP, signal.default_int_handler) if in_main_thread else None
    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        try:
            yield
        finally:
            stop.set()
            thread.join()
    except KeyboardInterrupt:
        if not overtaken:
            raise
    finally:
        if handler is not None:
            signal.signal(_STOP, handler)
    if overtaken:
        raise overtaken[0]


def _is_plain(name: str) -> bool:
    """Not the lease, a file being written, or a name that would lead out of the mirror."""
    return all(part and not part.startswith(".") for part in name.split("/"))


def _upload_order(name: str) -> tuple[bool, bool, int, str]:
    """The config marks a workdir as ours. Then come images, the episodes that name them, and the logs above those."""
    return name != layout.CONFIG, not name.startswith(f"{IMAGES}/"), -name.count("/"), name


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _whole_content(path: Path) -> bytes | None:
    """Without the line that is being appended. None if the file has gone."""
    with contextlib.suppress(FileNotFoundError):
        data = path.read_bytes()
        return data[: data.rfind(b"\n") + 1] if path.suffix == ".jsonl" else data
    return None
