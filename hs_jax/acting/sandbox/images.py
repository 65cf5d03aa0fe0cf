"""Gets the image that a task names, or builds it: once for each content, a few at a time, and in the background."""

import asyncio
import atexit
import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from hs_jax.acting.sandbox.engine import Image, find_image, within_our_limits
from hs_jax.acting.sandbox.layout import program
from hs_jax.acting.sandbox.spec import Recipe
from hs_jax.core.errors import SandboxError, UserError
from hs_jax.core.files.text import cache_folder, files_under
from hs_jax.core.settings import SandboxSettings

REPOSITORY = "hs-jax-task"
IMAGE_FAILED = "The task's image failed."
REMEMBERED_SECONDS = 600.0  # A failure stands this long. A group then waits for one build, and a registry may recover.
_ENDING_SECONDS = 10.0


class _Job(NamedTuple):
    recipe: Recipe
    kind: str
    runtime: str
    registry: str


_JOBS: dict[_Job, Future[Image]] = {}
_FAILED_AT: dict[_Job, float] = {}
_RUNNING: set[subprocess.Popen[bytes]] = set()
_LOCK, _ENDING, _SLOTS = threading.Lock(), threading.Event(), threading.Semaphore(min(os.cpu_count() or 1, 8))


def tree_digest(*paths: Path) -> str:
    """Of names, contents, links and who may execute. Times and owners differ between copies."""
    digest = hashlib.sha256()
    for top in filter(os.path.lexists, paths):
        for path in files_under(top, empty_folders=True) if stat.S_ISDIR(top.lstat().st_mode) else [top]:
            mode = path.lstat().st_mode
            digest.update(ascii((str(path.relative_to(top.parent)), stat.S_IFMT(mode), mode & 0o100)).encode())
            if stat.S_ISLNK(mode):
                digest.update(bytes(path.readlink()))
            elif stat.S_ISREG(mode):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def start_preparing(recipe: Recipe, settings: SandboxSettings) -> Future[Image]:
    """Returns at once. The threads are daemons, so that a run can end with builds still waiting."""
    job = _Job(recipe, settings.kind, settings.runtime, settings.registry)
    with _LOCK:
        if job not in _JOBS or time.monotonic() - _FAILED_AT.get(job, time.monotonic()) > REMEMBERED_SECONDS:
            _FAILED_AT.pop(job, None)
            future = _JOBS[job] = Future()
            future.set_running_or_notify_cancel()  # So that one episode cannot cancel it for the others.
            threading.Thread(target=_work, args=(job, future), name="image", daemon=True).start()
        return _JOBS[job]


async def prepared(recipe: Recipe, settings: SandboxSettings) -> Image:
    try:
        return await asyncio.wrap_future(start_preparing(recipe, settings))
    except (SandboxError, UserError, OSError) as error:
        raise SandboxError(f"{IMAGE_FAILED} {error}") from None  # A shared error would keep each episode's frames.


def forget_images() -> None:
    with _LOCK:
        for job in [job for job, future in _JOBS.items() if future.done()]:
            del _JOBS[job]
            _FAILED_AT.pop(job, None)
    find_image.cache_clear()


def _work(job: _Job, future: Future[Image]) -> None:
    try:
        future.set_result(_prepare(job))
    except Exception as error:
        _FAILED_AT[job] = time.monotonic()
        future.set_exception(error)


def _prepare(job: _Job) -> Image:
    recipe, in_pods = job.recipe, job.kind == "kubernetes"
    if in_pods and recipe.name:  # The nodes pull it.
        return Image(recipe.name, {})
    engine = ("podman" if shutil.which("podman") else "docker") if in_pods else job.kind
    name = recipe.name or f"localhost/{REPOSITORY}:{recipe.digest}"
    if not _exists(engine, name):
        with _alone_with(name), _SLOTS:
            if not _exists(engine, name):
                _run(
                    engine, ["pull", "--", in_full(name)] if recipe.name else _build(job, engine, name), recipe.seconds
                )
    if not in_pods:
        return find_image(engine, name)
    pushed = f"{job.registry.rstrip('/')}/{REPOSITORY}:{recipe.digest}"
    with _SLOTS:
        _run(engine, ["tag", "--", name, pushed], recipe.seconds)
        _run(engine, ["push", "--", pushed], recipe.seconds)
    return find_image(engine, name)._replace(id=pushed)


def in_full(name: str) -> str:
    """Tasks are written for Docker, where a name without a registry is Docker Hub's. Podman would refuse it."""
    first, slash, _ = name.partition("/")
    return name if slash and (first == "localhost" or {".", ":"} & set(first)) else f"docker.io/{name}"


def _exists(engine: str, name: str) -> bool:
    with contextlib.suppress(SandboxError):
        return bool(find_image(engine, name))
    return False


@contextlib.contextmanager
def _alone_with(name: str) -> Iterator[None]:
    """Among all processes of this machine."""
    (folder := cache_folder() / "images").mkdir(parents=True, exist_ok=True)
    with (folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _build(job: _Job, engine: str, name: str) -> list[str]:
    context = job.recipe.context
    if not context or tree_digest(context) != job.recipe.digest:  # It would be cached under the wrong content.
        raise SandboxError(f"{context} has changed since the tasks were loaded.")
    options = ["--force-rm", f"--tag={name}", f"--file={context / 'Dockerfile'}"]
    if engine == "podman":  # Docker's format keeps SHELL, and the host's proxy variables may hold a password.
        options += ["--layers", "--format=docker", "--http-proxy=false", *within_our_limits()]
        options += [f"--runtime={job.runtime}"] if job.runtime and job.kind == engine else []
    return ["build", *options, str(context)]


def _run(engine: str, arguments: list[str], seconds: float) -> None:
    if _ENDING.is_set():
        raise SandboxError("The run has ended.")
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([program(engine), *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        _RUNNING.add(process)
        try:
            outcome = f"exited with {process.wait(seconds)}"
        except subprocess.TimeoutExpired:
            outcome = f"was stopped after {seconds:g} seconds"
            _end(process)
        _RUNNING.discard(process)
        if outcome != "exited with 0":
            log.seek(max(log.seek(0, os.SEEK_END) - 1500, 0))
            raise SandboxError(f"{engine} {arguments[0]} {outcome}:\n{log.read().decode(errors='replace').strip()}")


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_ENDING_SECONDS)
    process.kill()


@atexit.register
def _end_all() -> None:
    _ENDING.set()
    for process in list(_RUNNING):
        _end(process)
