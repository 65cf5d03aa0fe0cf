"""Runs the compiler in a child process: no accelerator, no cloud look-ups and, where bubblewrap works, no network."""

import importlib.metadata
import importlib.util
import json
import os
import pickle
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hs_jax.core.errors import UserError
from hs_jax.core.files.text import cache_folder
from hs_jax.core.terminal import say
from hs_jax.jobs.capacity.hardware import Hardware
from hs_jax.jobs.capacity.workload import Workload

_NO_NETWORK = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]


class NoCompilerError(UserError):
    pass


def has_tpu_compiler() -> bool:
    return (platform.system(), platform.machine()) == ("Linux", "x86_64")


def has_gpu_compiler() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (13, 12))


def _compiler_environment(hardware: Hardware) -> dict[str, str]:
    """The variables under which the compiler for `hardware` starts, and finds no accelerator."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TPU_")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false", "CUDA_VISIBLE_DEVICES": ""}
    if hardware.chip.platform == "gpu":
        if not has_gpu_compiler():
            raise NoCompilerError(
                "The GPU compiler is not installed. It needs Linux, but no GPU. To get it, install hs_jax's cuda "
                'extra: launch/setup.sh cuda, or pip install "jax[cuda13]" at the version of your JAX.'
            )
        return environment
    if not has_tpu_compiler():
        raise NoCompilerError("The TPU compiler exists only for Linux on x86-64.")
    if not importlib.util.find_spec("libtpu"):
        environment["TPU_LIBRARY_PATH"] = str(cached_libtpu())
    return environment | {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_ACCELERATOR_TYPE": str(hardware),
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def compile_offline(work: Workload) -> dict[str, Any]:
    environment = _compiler_environment(work.hardware)
    say(f"Compiling the update for {work.hardware}. This can take a few minutes.")
    isolated = shutil.which("bwrap") and subprocess.run([*_NO_NETWORK, "true"], capture_output=True).returncode == 0
    command = [*(_NO_NETWORK if isolated else []), sys.executable, "-m", "hs_jax.jobs.capacity.compile"]
    result = subprocess.run(command, input=pickle.dumps(work), env=environment, capture_output=True)
    if result.returncode:
        detail = result.stderr.decode(errors="replace").strip()[-3000:]
        # On a GPU a run may still work: a kernel that does not compile gives way to the portable one.
        failure = NoCompilerError if work.hardware.chip.platform == "gpu" else RuntimeError
        raise failure(f"The compiler for {work.hardware} failed with exit status {result.returncode}:\n{detail}")
    return json.loads(result.stdout.splitlines()[-1])


def cached_libtpu() -> Path:
    """Kept out of the environment, where it would make every later import of JAX look for a TPU."""
    requirements = importlib.metadata.requires("jax") or []
    requirement = next(line.partition(";")[0].strip() for line in requirements if line.startswith("libtpu"))
    folder = cache_folder() / f"libtpu-for-jax-{importlib.metadata.version('jax')}"
    if not folder.exists():
        say(f"Installing the TPU compiler, {requirement}, into {folder}.")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as partial:
                pip = [sys.executable, "-m", "pip", "install", "--no-deps", f"--target={partial}/files", requirement]
                subprocess.run(pip, check=True, capture_output=True, text=True)
                if not folder.exists():  # Another plan may have been quicker.
                    Path(partial, "files").rename(folder)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", str(error)).strip()[-500:]
            raise NoCompilerError(
                f"Could not install {requirement}: {reason}\nInstall it yourself, or set HS_JAX_CACHE."
            ) from error
    return folder / "libtpu" / "libtpu.so"
