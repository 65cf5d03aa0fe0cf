"""One cache of compiled programs for all of a user's runs."""

import contextlib
import hashlib
import os
import platform
import tempfile
from pathlib import Path

import jax
from jax._src import compilation_cache  # Its store has no public name.
from jax._src.compilation_cache_interface import CacheInterface

from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.text import CACHE_VARIABLE, cache_folder
from hs_jax.core.terminal import warn
from hs_jax.jobs.setup.compile_notice import announce_long_compiles
from hs_jax.jobs.setup.precision import cpu_features
from hs_jax.workdir.layout import COMPILED
from hs_jax.workdir.reader import StoredRun

MAX_BYTES = 2 << 30
_chosen: set[str] = set()  # By us, and so not by the user.


class ProgramStore(CacheInterface):
    """JAX's own writes in place and never again, so a kill, a full disk or a second run can spoil an entry for good."""

    def __init__(self, folder: Path) -> None:
        self._path = folder

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            os.utime(self._path / key)
            return (self._path / key).read_bytes()
        return None

    def put(self, key: str, value: bytes) -> None:
        """A program that finds no room is only compiled again."""
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self._path) as partial:
            Path(partial, key).write_bytes(value)
            Path(partial, key).replace(self._path / key)


def use_compile_cache(workdir: StoredRun) -> None:
    """The user's own choice comes first. Several hosts use the workdir, since only one writes and all must read."""
    announce_long_compiles()  # Every job that compiles comes here first.
    current, enabled = (jax.config.values[key] for key in ("jax_compilation_cache_dir", "jax_enable_compilation_cache"))
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or current not in (None, *_chosen) or not enabled:
        return
    folder = _users_folder() if jax.process_count() == 1 else None
    _chosen.add(location := str(folder or workdir.compiled))
    compilation_cache.set_cache_dir(location)
    compilation_cache.reset_cache()
    if is_url(location):  # XLA's own caches, which JAX puts beside its own, cannot open a bucket.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if folder:
        compilation_cache._cache = ProgramStore(folder)
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:  # The sampler has many quick programs.
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _users_folder() -> Path | None:
    """One for each kind of CPU: machines may share a home, and a program may need an instruction that one lacks."""
    root = cache_folder() / COMPILED
    folder = root / hashlib.sha256(ascii([platform.machine(), *sorted(cpu_features())]).encode()).hexdigest()[:16]
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)  # Whoever can write there can run code as this user.
        folder.mkdir(exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warn(f"Cannot write to {root}: {error.strerror}. Compiled programs stay in the workdir. Set {CACHE_VARIABLE}.")
        return None
    _trim(root)
    return folder


def _trim(root: Path) -> None:
    """To the files that were used last."""
    room = MAX_BYTES
    with contextlib.suppress(OSError):  # Another run is at it.
        for file in sorted(filter(Path.is_file, root.rglob("*")), key=os.path.getmtime, reverse=True):
            if (room := room - file.stat().st_size) < 0:
                file.unlink()
