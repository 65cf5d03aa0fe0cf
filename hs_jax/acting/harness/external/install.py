"""Installs an agent's packages, with a Node.js or Python of its own, into a cache."""

import asyncio
import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from hs_jax.acting.harness.external.definition import INSTALL_PATH, Packages
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import cache_folder

_COMPLETE = ".complete"


def folder_of(packages: Packages) -> Path:
    """Named by what it holds, so definitions that install the same share it."""
    contents = platform.machine() + packages.model_dump_json(exclude_defaults=True)
    return cache_folder() / "agents" / hashlib.sha256(contents.encode()).hexdigest()[:16]


def is_installed(packages: Packages) -> bool:
    return not packages.names or (folder_of(packages) / _COMPLETE).exists()


def install(packages: Packages) -> Path:
    """An installation that was cut short is started again."""
    if platform.system() != "Linux":
        raise UserError(
            f"Packages installed on {platform.system()} would not run in a Linux container. Put the agent in "
            "sandbox.image, and give it a definition without [install] (docs/agents.md)."
        )
    folder = folder_of(packages)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_suffix(".lock").open("a")
    except OSError as error:
        raise UserError(f"Cannot write to {folder.parent}: {error.strerror}. Set HS_JAX_CACHE.") from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_installed(packages):
            shutil.rmtree(folder, ignore_errors=True)
            _install_into(folder, packages)
            (folder / _COMPLETE).touch()
    return folder


def _install_into(folder: Path, packages: Packages) -> None:
    runtimes = ["nodejs"] * bool(packages.npm) + ["python", "pip"] * bool(packages.pip)
    asyncio.run(_install_from_conda_forge(folder, [*runtimes, *packages.conda]))
    if packages.npm:  # Without scripts, nothing of a package runs outside the sandbox.
        quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
        _run(folder, ["npm", "install", "--global", f"--prefix={folder}", "--ignore-scripts", *quiet, *packages.npm])
    if packages.pip:
        _run(folder, ["python", "-s", "-m", "pip", "install", "--quiet", "--no-user", *packages.pip])
        _relocate_scripts(folder)
    _run(folder, ["chmod", "-R", "a+rX", str(folder)])  # Root's sandboxes run as nobody.


async def _install_from_conda_forge(folder: Path, specs: Sequence[str]) -> None:
    import rattler

    downloads = cache_folder() / "agents" / "downloads"
    try:
        gateway = rattler.Gateway(cache_dir=downloads / "index")
        records = await rattler.solve(["conda-forge"], specs, gateway, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(
            records,
            folder,
            cache_dir=downloads,
            execute_link_scripts=False,
            show_progress=False,
            alternative_target_prefix=INSTALL_PATH,
        )
    except Exception as error:
        raise UserError(f"Installing {', '.join(specs)} from conda-forge failed: {error}") from error


def _run(folder: Path, command: Sequence[str]) -> None:
    # The user's environment stays, for mirrors, proxies and certificates.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    environment["PATH"] = f"{folder / 'bin'}:{os.environ.get('PATH', os.defpath)}"
    result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise UserError(f"`{' '.join(command)}` failed:\n{(result.stdout + result.stderr).strip()[-2000:]}")


def _relocate_scripts(folder: Path) -> None:
    """pip writes the host's path of Python into each script."""
    for script in (folder / "bin").iterdir():
        if script.is_file() and not script.is_symlink():
            content = script.read_bytes()
            if content.startswith(b"#!") and bytes(folder) in content:
                script.write_bytes(content.replace(bytes(folder), INSTALL_PATH.encode()))
