"""Finds other interpreters. As a program, it prints the one that gets another version of JAX than this one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

NEWEST_FIRST = ["python3.13", "python3.12"]


def find_python(names):
    """The first that can make an environment, or an empty string."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    found = [path for name in names for path in [shutil.which(name), *pyenv.glob(f"versions/*/bin/{name}")] if path]
    probes = ((path, subprocess.run([path, "-c", "import ensurepip"], stderr=subprocess.DEVNULL)) for path in found)
    return next((str(path) for path, probe in probes if probe.returncode == 0), "")


if __name__ == "__main__":
    print(find_python(NEWEST_FIRST if sys.version_info < (3, 12) else ["python3.11"]))
