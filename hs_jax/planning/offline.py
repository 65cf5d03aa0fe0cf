"""Runs the TPU compiler in a child process, with its cloud look-ups off and, where bubblewrap works, no network."""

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

from hs_jax.errors import UserError
from hs_jax.experiment.terminal import say
from hs_jax.planning.workload import Workload
from hs_jax.textfiles import cache_folder

_NO_NETWORK = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]


class NoCompilerError(UserError):
    pass


def has_tpu_compiler() -> bool:
    return (platform.system(), platform.machine()) == ("Linux", "x86_64")


def compile_offline(work: Workload) -> dict[str, Any]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TPU_")}
    environment |= {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_ACCELERATOR_TYPE": str(work.hardware),
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    if not importlib.util.find_spec("libtpu"):
        environment["TPU_LIBRARY_PATH"] = str(cached_libtpu())
    isolated = shutil.which("bwrap") and subprocess.run([*_NO_NETWORK, "true"], capture_output=True).returncode == 0
    command = [*(_NO_NETWORK if isolated else []), sys.executable, "-m", "hs_jax.planning.compile"]
    result = subprocess.run(command, input=pickle.dumps(work), env=environment, capture_output=True)
    if result.returncode:
        detail = result.stderr.decode(errors="replace").strip()[-3000:]
        raise RuntimeError(f"The TPU compiler failed with exit status {result.returncode}:\n{detail}")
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
